"""An error at run time, and a NaN that anomaly detection finds, point to the user's line."""

import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MESH = sl.Mesh.simulated({"dp": 4})


def look_up(ids, table):
    rows = F.embedding(ids, table)
    return rows * 2


def look_up_elsewhere(ids, table):
    found = F.embedding(ids, table)
    return found * 2


def root(x):
    y = (x * x).sqrt()
    return y + 1


def frames_of(call):
    with pytest.raises((IndexError, RuntimeError)) as caught:
        call()
    return traceback.extract_tb(caught.tb)


def check_errors(mesh):
    ids, table = torch.tensor([0, 8]), torch.ones(8, 2, requires_grad=True)
    for type in ("<>", "<dp: S(0)>"):
        for function, variable in ((look_up, "rows"), (look_up_elsewhere, "found")):
            for run in (function, lambda *args: checkpoint(function, *args, use_reentrant=False)):  # noqa: B023
                frames = frames_of(lambda: sl.shard_fn(run)(ids, sl.shard(table, type, mesh)))  # noqa: B023
                assert (frames[-1].name, frames[-1].line) == (
                    function.__name__,
                    f"{variable} = F.embedding(ids, table)",
                )
                assert not any(frame.filename.startswith("<") for frame in frames)


def test_an_error_ends_at_the_users_line(on_four):
    on_four(check_errors)


def test_an_error_outside_a_function_does_not_name_the_line_that_was_traced():
    table = sl.shard(torch.ones(8, 3), "<dp: S(0)>", MESH)
    table.index_select(0, torch.tensor([7]))
    lines = [frame.line for frame in frames_of(lambda: table.index_select(0, torch.tensor([8])))]
    assert any("[8]" in line for line in lines) and not any("[7]" in line for line in lines)


def check_anomalies(mesh):
    checkpointed = sl.shard_fn(lambda x: checkpoint(root, x, use_reentrant=False))
    for fn in (sl.shard_fn(root), checkpointed, sl.shard_fn(root, compile=True)):
        x = sl.shard(torch.zeros(4, requires_grad=True), "<dp: S(0)>", mesh)
        fn.plan(x)
        with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
            warnings.simplefilter("always")
            with pytest.raises(RuntimeError, match="returned nan"):
                fn(x).backward(torch.ones(4))
        report = next(str(w.message) for w in caught if "Error detected in" in str(w.message))
        assert "in root\n    y = (x * x).sqrt()\n" in report and "<shardlang" not in report


def test_anomaly_detection_names_the_users_line(on_four):
    on_four(check_anomalies)
