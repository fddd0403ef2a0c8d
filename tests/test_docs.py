"""Runs the ```python blocks of the README and of each page of the manual."""

import inspect
import pathlib
import re

import pytest

import shardlang as sl

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": "__main__"}
    try:
        for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
            exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), scope)
    finally:
        sl.set_mesh(None)
    assert len(scope) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", sl.__all__)
def test_a_public_name_is_documented(name):
    public = getattr(sl, name)
    members = vars(public).items() if inspect.isclass(public) else ()
    methods = {key: m for key, m in members if key[0] != "_" and (callable(m) or isinstance(m, property))}
    assert [key for key, member in {name: public, **methods}.items() if not inspect.getdoc(member)] == []
    assert name in (ROOT / "docs" / "api.md").read_text()
