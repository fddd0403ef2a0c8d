"""Reads a picture back, as a browser would parse it."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """`elements` has each tag with its attributes and text. Unbalanced markup fails."""

    def __init__(self, value):
        super().__init__()
        self.html, self.elements, self._open = value._repr_html_(), [], []
        self.feed(self.html)
        assert not self._open
        self.text = self.elements[0]["text"]

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, "text": "", "style": "", **dict(attrs)})
        self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    @property
    def tiles(self):
        return [element for element in self.elements if "title" in element]

    def row(self, text):
        (found,) = (element["text"] for element in self.elements if element["tag"] == "tr" and text in element["text"])
        return found
