"""The notebooks run, and are stored with outputs that are fit to read."""

import copy
import re

import nbformat
import pytest

from tests.display.notebooks import NOTEBOOKS, ROOT, executed


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def kinds(notebook):
    """What each cell shows, but for stderr, where a new machine reports such things as building a font cache."""
    return [
        [o.get("ename") or o.get("name") or sorted(o.data) for o in cell.outputs if o.get("name") != "stderr"]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def test_the_notebooks_are_numbered_in_order():
    assert [path.name[:2] for path in NOTEBOOKS] == [f"{n:02}" for n in range(1, max(len(NOTEBOOKS), 7) + 1)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_the_kinds_of_output_that_are_stored(path):
    stored = nbformat.read(path, as_version=4)
    assert kinds(executed(copy.deepcopy(stored))) == kinds(stored)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_have_pictures_and_no_warning_or_path(path):
    notebook = nbformat.read(path, as_version=4)
    shown = outputs(notebook)
    assert any("text/html" in output.get("data", {}) for output in shown)
    assert all(output.get("name") != "stderr" for output in shown)
    assert {output.ename for output in shown if "ename" in output} <= {"ShardTypeError"}
    assert not re.search(rf"{re.escape(str(ROOT))}|site-packages|ipykernel_\d", path.read_text())
    links = re.findall(r"\]\((\.\./[^)#]+)", "".join(c.source for c in notebook.cells if c.cell_type == "markdown"))
    assert [link for link in links if not (path.parent / link).exists()] == []
