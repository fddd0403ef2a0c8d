"""`sl.record()` lists the collectives that really ran, as a plan's records."""

import collections
import inspect
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.ranks import counting


def layers(x: "<dp: V>", weights: "<dp: R>"):
    x = (x @ weights[0]).tanh()
    x = (x @ weights[1]).tanh()
    x = checkpoint(lambda x: sl.all_gather(x @ weights[2], "dp").tanh() * x.sum(), x, use_reentrant=False)
    return sl.all_reduce(x.sum(), "dp")


def split(mesh, *shape):
    return sl.shard(torch.ones(shape, requires_grad=True), "<dp: S(0)>", mesh)


def step_runs_its_plan(mesh, options):
    step = sl.shard_fn(layers, bucket_mb=0, **options)
    args = split(mesh, 8, 4), [split(mesh, 4, 4) for _ in range(3)]
    planned = step.plan(*args).collectives
    assert {"gathered again", "checkpoint repeats", "gradient"} <= {c.reason.split(":")[0] for c in planned}
    for _ in range(2):
        with sl.record() as log, counting() as calls:
            step(*args).backward()
        assert collections.Counter(log.collectives) == collections.Counter(planned)
        if mesh.backend.kind == "distributed":
            assert [c.kind for c in log.collectives] == [call.kind for call in calls]
    step(*args).backward()
    assert len(log.collectives) == len(planned)


@pytest.mark.parametrize("options", [{}, {"overlap": False}, {"compile": True}], ids=str)
def test_a_step_records_what_its_plan_lists(on_four, options):
    on_four(step_runs_its_plan, options)


def this_line():
    return inspect.currentframe().f_back.f_lineno


def ops_outside_a_function(mesh):
    x = split(mesh, 8, 2)
    other = getattr(sl.Mesh, mesh.backend.kind)({"a": 2, "b": 2})
    pieces = sl.reinterpret(x, "<dp: V>")
    with sl.record() as log:
        line = this_line()
        x.full()
        first = sl.reshard(x, "<dp: S(1)>")
        second = sl.reshard(x, "<dp: S(1)>")
        sl.all_reduce(pieces, "dp")
        sl.all_reduce(pieces, "dp")
        sl.reshard(x, "<b: S(1)>", other)
        sl.broadcast_(sl.shard(torch.ones(3), "<>", mesh))
        (first + second).backward(torch.ones(8, 2))
    assert [(c.kind, c.phase, c.line.line - line) for c in log.collectives] == [
        ("all_gather", "forward", 1),
        ("all_to_all", "forward", 2),
        ("all_to_all", "forward", 3),
        ("all_reduce", "forward", 4),
        ("all_reduce", "forward", 5),
        ("all_to_all", "forward", 6),
        ("broadcast", "forward", 7),
        ("all_to_all", "backward", 3),
        ("all_to_all", "backward", 2),
    ]
    assert {(c.line.file, c.axes) for c in log.collectives} == {(__file__, ("dp",))}
    assert log.collectives[0].bytes == 3 * 2 * 2 * 4


def test_a_collective_outside_a_function_is_recorded_at_the_line_that_ran_it(on_four):
    on_four(ops_outside_a_function)


def test_logs_nest_and_hear_other_threads():
    x = split(sl.Mesh.simulated({"dp": 2}), 4)
    with sl.record() as outer:
        with sl.record() as inner:
            (thread := threading.Thread(target=x.full)).start()
            thread.join()
        x.full()
    assert (len(outer.collectives), len(inner.collectives)) == (2, 1)
