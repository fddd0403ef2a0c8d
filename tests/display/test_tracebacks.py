"""An error in a trace shows the user's frames, unless the fault is shardlang's."""

import traceback

import pytest
import torch

import shardlang as sl
from shardlang.tracing.builder import Trace

X = sl.shard(torch.zeros(4, 8), "<tp: S(0)>", sl.Mesh.simulated({"tp": 2}))


def raised(function, kind):
    with pytest.raises(kind) as caught:
        sl.shard_fn(function)(X)
    return caught.value, traceback.extract_tb(caught.value.__traceback__)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x @ x, RuntimeError),
        (lambda x: torch.nn.functional.layer_norm(x, (3,)), RuntimeError),
        (lambda x: x.view(5, 5), RuntimeError),
        (lambda x: x.sum(7), IndexError),
        (lambda x: x[9], IndexError),
        (lambda x: x.sum(dmi=0), TypeError),
        (lambda x: x.data_ptr(), sl.ShardTypeError),
        (lambda x: {}["missing"], KeyError),
    ],
)
def test_a_traceback_ends_at_the_users_line(function, kind):
    _, frames = raised(function, kind)
    assert (frames[-1].filename, frames[-1].lineno) == (__file__, function.__code__.co_firstlineno)
    assert all(frame.filename.endswith(("test_tracebacks.py", "shard_fn.py")) for frame in frames)


def test_the_users_own_cause_is_kept():
    def function(x):
        raise ValueError("outer") from KeyError("inner")

    assert isinstance(raised(function, ValueError)[0].__cause__, KeyError)


def test_a_fault_inside_shardlang_keeps_its_frames(monkeypatch):
    monkeypatch.setattr(Trace, "add", None)
    assert "tracing" in raised(lambda x: x.exp(), TypeError)[1][-1].filename
