"""A call reuses its trace until something that it read has changed."""

import types

import pytest
import torch

import shardlang as sl
from shardlang.language import limits

TP = sl.Mesh.simulated({"tp": 2})
SCALE = 2


def test_a_cached_call_runs_no_user_code_and_only_plain_tensors():
    runs, seen = [], set()

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.update(type(arg) for arg in args if isinstance(arg, torch.Tensor))
            return function(*args, **(kwargs or {}))

    @sl.shard_fn
    def f(x, scale):
        runs.append(scale)
        return x.sum() * scale

    x = sl.shard(torch.ones(4), "tp: S(0)", TP)
    assert [f(x, scale).item() for scale in (1, 2, 1.0, 1)] == [4, 8, 4, 4]
    with Spy():
        f(x, 2)
    assert (runs, seen) == ([1, 2, 1.0], {torch.Tensor})


def helper(x):
    return x * SCALE


def test_a_change_to_what_the_function_reads_causes_a_new_trace(monkeypatch):
    shift, config, table, w = 0, types.SimpleNamespace(power=1), {"sign": 1}, torch.ones(1)
    f = sl.shard_fn(lambda x: (helper(x) ** config.power * table["sign"] * w + shift).sum())
    x, results = sl.shard(torch.ones(1), "tp: S(0)", TP), []
    results.append(f(x).item())
    monkeypatch.setitem(globals(), "SCALE", 3)
    results.append(f(x).item())
    config.power = 2
    results.append(f(x).item())
    table["sign"] = -1
    results.append(f(x).item())
    shift = 10
    results.append(f(x).item())
    w.mul_(2)
    results.append(f(x).item())
    w = torch.zeros(1)
    results.append(f(x).item())
    assert results == [2, 3, 9, -9, 1, -8, 10]


def test_a_function_that_keeps_retracing_warns_once_and_its_cache_is_bounded():
    f, x = sl.shard_fn(lambda x, step: x * step), sl.shard(torch.ones(2), "tp: S(0)", TP)
    with pytest.warns(UserWarning, match="its argument step keeps changing") as caught:
        for step in range(limits.CACHED_TRACES + 10):
            f(x, step / 2)
    assert len(caught) == 1
    assert len(f._cache) == limits.CACHED_TRACES
