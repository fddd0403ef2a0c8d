"""What people do in a notebook works in a real kernel: editing cells, running them twice, and making mistakes."""

import re

import pytest
from nbformat import v4

from tests.display.notebooks import executed

DEFINE = """
@sl.shard_fn
def total(x: "<tp: S(0)>"):
    y = helper(x) * scale
    return y.sum()
""".strip()

CELLS = {
    "set up": "import torch, shardlang as sl\nsl.set_mesh(sl.Mesh.simulated({'tp': 2}))\nx, scale = torch.ones(6), 1",
    "helper": "def helper(x):\n    return x + 1",
    "define": DEFINE,
    "call": "total(x).item()",
    "call again": "total(x).item()",
    "edit the helper": "def helper(x):\n    return x + 2\ntotal(x).item()",
    "edit a global": "scale = 10\ntotal(x).item()",
    "edit the function": DEFINE.replace("sum", "mean") + "\ntotal(x).item()",
    "define again": DEFINE,
    "plan": "total.plan(x)",
    "change the mesh": "old = sl.shard(x, '<tp: S(0)>')\nsl.set_mesh(sl.Mesh.simulated({'tp': 3}))\ntotal(x).mesh",
    "an old value": "total(old).mesh",
    "mix meshes": "old + sl.shard(x, '<tp: S(0)>')",
    "many meshes": (
        "for n in range(1, 12):\n    with sl.Mesh.abstract({'tp': n}):\n        plan = total.plan(x)\n"
        "len(plan.collectives)"
    ),
    "refuse": "def helper(x):\n    return x * x.data_ptr()\ntotal(x)",
    "misshape": "def helper(x):\n    return x.view(4, 4)\ntotal(x)",
    "mend": "def helper(x):\n    return x\ntotal(x).item()",
    "magic": "%time helper = lambda x: -x\n@sl.shard_fn\ndef peak(x: '<tp: S(0)>'):\n    return x.amax()\npeak.plan(x)",
}


@pytest.fixture(scope="module")
def shown():
    """Each cell's outputs as plain text."""

    def text(output):
        whole = output.get("text") or "\n".join(output.get("traceback", ())) or output.data["text/plain"]
        return re.sub(r"\x1b\[[\d;]*m", "", whole)

    notebook = executed(v4.new_notebook(cells=[*map(v4.new_code_cell, CELLS.values())]), allow_errors=True)
    return {name: "".join(map(text, cell.outputs)) for name, cell in zip(CELLS, notebook.cells)}


def test_each_edit_takes_effect_at_the_next_call(shown):
    steps = ["call", "call again", "edit the helper", "edit a global", "edit the function", "mend"]
    assert [shown[step] for step in steps] == ["12.0", "12.0", "18.0", "180.0", "30.0", "60.0"]


def test_a_plan_shows_the_lines_of_the_cells_that_defined_them(shown):
    assert "In[6]:2  return x + 2" in shown["plan"] and "In[9]:4  return y.sum()" in shown["plan"]
    assert "In[18]:4  return x.amax()" in shown["magic"]


def test_a_new_mesh_takes_over_and_old_values_keep_theirs(shown):
    assert (shown["change the mesh"], shown["an old value"]) == tuple(f"Mesh.simulated({{'tp': {n}}})" for n in (3, 2))
    assert "Mesh.simulated({'tp': 3}), but this call runs on Mesh.simulated({'tp': 2})" in shown["mix meshes"]


def test_planning_on_many_meshes_does_not_warn_of_retracing(shown):
    assert shown["many meshes"] == "1"


def test_a_refusal_is_its_message_and_the_cells_that_led_there(shown):
    lines = shown["refuse"].splitlines()
    assert lines[0].startswith("ShardTypeError: ") and lines[1] == "  In[15]:2    return x * x.data_ptr()"
    assert lines[-3:] == ["Reached through:", "  In[15]:3    total(x)", "  In[9]:3    y = helper(x) * scale"]


def test_an_error_of_pytorchs_shows_no_frame_of_the_tracer(shown):
    assert re.findall(r"^Cell (In\[\d+\], line \d)", shown["misshape"], re.MULTILINE)[-1] == "In[16], line 2"
    assert "tracing" not in shown["misshape"] and "shape '[4, 4]' is invalid" in shown["misshape"]
