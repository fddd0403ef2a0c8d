"""A timeline of lanes, which draws itself as text and as SVG."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from shardlang.display import markup
from shardlang.display.markup import FAINT, Html, side_by_side, tag
from shardlang.display.units import aligned, duration, grouped

KINDS = {
    "forward": ("F", markup.BLUE),
    "recompute": ("r", markup.VIOLET),
    "backward": ("B", markup.GREEN),
    "optimizer": ("O", "#b98a00"),
    "waiting": ("!", markup.RED),
    "bubble": (".", markup.GREY),
    "collective": ("=", markup.ORANGE),
}
"""The letter and the colour of each kind of span."""
_COLUMNS = 96
_WIDTH, _ROW, _MOST_SHAPES = 720, 22, 400


@attrs.frozen
class Span:
    lane: str
    kind: str
    """One of `KINDS`."""
    start: float
    end: float
    label: str = ""

    def moved(self, by: float, lane: str | None = None) -> Span:
        return Span(lane or self.lane, self.kind, self.start + by, self.end + by, self.label)


@attrs.frozen(repr=False)
class Timeline:
    """What each stream does during a step. Print it, or let a notebook draw it."""

    spans: tuple[Span, ...]

    @property
    def seconds(self) -> float:
        return max((span.end for span in self.spans), default=0.0)

    @property
    def lanes(self) -> dict[str, list[Span]]:
        """The spans of each lane, in order. Devices come before links."""
        lanes = grouped(self.spans, lambda span: span.lane).items()
        ordered = sorted(lanes, key=lambda lane: all(span.kind == "collective" for span in lane[1]))
        return {name: sorted(spans, key=lambda span: span.start) for name, spans in ordered}

    def __repr__(self) -> str:
        if not (seconds := self.seconds):
            return "Nothing runs."
        rows = [
            (name, "|" + "".join(KINDS[kind][0] if kind else " " for kind in _sampled(spans, seconds, _COLUMNS)) + "|")
            for name, spans in self.lanes.items()
        ]
        legend = "  ".join(f"{KINDS[kind][0]} {kind}" for kind in self._kinds)
        return "\n".join(aligned([*rows, ("", "0" + duration(seconds).rjust(_COLUMNS + 1)), ("", legend)]))

    @property
    def _kinds(self) -> list[str]:
        return sorted({span.kind for span in self.spans}, key=list(KINDS).index)

    def picture(self) -> Html:
        if not (seconds := self.seconds):
            return tag("div", FAINT, "Nothing runs.")
        lanes = self.lanes
        left = 12 + 7 * max(map(len, lanes))
        shapes = []
        for row, (name, spans) in enumerate(lanes.items()):
            shapes.append(_text(name, 0, row))
            for span in spans if len(spans) <= _MOST_SHAPES else _coarse(spans, seconds):
                x, width = left + span.start / seconds * _WIDTH, (span.end - span.start) / seconds * _WIDTH
                title = tag("title", "", f"{span.label or span.kind}: {duration(span.end - span.start)}")
                place = {"x": f"{x:.2f}", "y": row * _ROW + 2, "width": f"{width:.2f}", "height": _ROW - 4}
                shapes.append(tag("rect", "", title, fill=KINDS[span.kind][1], **place))
        shapes += [_text("0", left, len(lanes)), _text(duration(seconds), left + _WIDTH, len(lanes), "end")]
        width, height = left + _WIDTH, (len(lanes) + 1) * _ROW
        svg = tag("svg", "max-width:100%", shapes, width=width, viewBox=f"0 0 {width} {height}", role="img")
        return tag("div", "", svg, side_by_side([markup.pill(KINDS[kind][1], kind) for kind in self._kinds], gap=6))

    def _repr_html_(self) -> str:
        return markup.card(self.picture())


def _text(text: str, x: int, row: int, anchor: str = "start") -> Html:
    return tag("text", f"font-size:12px;text-anchor:{anchor}", text, x=x, y=row * _ROW + 15, fill="currentColor")


def _sampled(spans: Sequence[Span], seconds: float, columns: int) -> list[str]:
    """The kind of span to draw in each column, or "". Rounding errors carry over, so each kind gets its share."""
    step = seconds / columns
    shares = [collections.defaultdict[str, float](float) for _ in range(columns)]
    for span in spans:
        for column in range(int(span.start / step), min(int(span.end / step) + 1, columns)):
            shares[column][span.kind] += min(span.end / step, column + 1) - max(span.start / step, column)
    owed, kinds = collections.defaultdict[str, float](float), []
    for own in shares:
        own[""] = 1 - sum(own.values())
        for kind, share in own.items():
            owed[kind] += share
        kinds.append(max((kind for kind, share in own.items() if share > 1e-9), key=owed.__getitem__))
        owed[kinds[-1]] -= 1
    return kinds


def _coarse(spans: Sequence[Span], seconds: float) -> list[Span]:
    step, merged = seconds / _MOST_SHAPES, list[Span]()
    for column, kind in enumerate(_sampled(spans, seconds, _MOST_SHAPES)):
        start = merged.pop().start if merged and merged[-1].kind == kind else column * step
        merged.append(Span(spans[0].lane, kind, start, (column + 1) * step))
    return [span for span in merged if span.kind]
