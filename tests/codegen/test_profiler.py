"""Under the profiler, each collective has its axis and reason, and the user's ranges hold the ops that they held."""

import collections

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.reference import randn


def layer(x, w):
    with record_function("product"):
        y = x @ w.T
    return y.tanh()


def model(x, weights):
    for index, w in enumerate(weights):
        with record_function('layer "%s"'):
            x = checkpoint(layer, x, w, use_reentrant=False) if index else layer(x, w)
    total = x.sum()
    with record_function("only a collective"):
        return sl.reshard(total, "<dp: I>").exp()


def events(call):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        call()
    return profiler.events()


def ranges_around(event):
    parent = event.cpu_parent
    return [] if parent is None else [*ranges_around(parent), *[parent.name] * parent.is_user_annotation]


def check_profile(mesh):
    fn = sl.shard_fn(model, in_types=["<dp: S(0)>", "<dp: R>"])
    x, weights = sl.shard([randn(8, 4), [randn(4, 4, seed=seed) for seed in range(3)]], "<dp: S(0)>", mesh)
    losses = [fn(x, weights)]
    phases = {"forward": events(lambda: losses.append(fn(x, weights))), "backward": events(losses[0].backward)}
    for phase, found in phases.items():
        planned = [c for c in fn.plan(x, weights).collectives if c.phase == phase]
        labels = [event.name for event in found if " over dp: " in event.name and not event.name.startswith("wait")]
        assert planned and labels == [f"{c.kind} over dp: {c.reason}" for c in planned]
    counts = collections.Counter(event.name for event in phases["forward"])
    assert (counts['layer "%s"'], counts["product"], counts["only a collective"]) == (3, 3, 1)
    if mesh.backend.kind == "distributed":
        around = {name: [ranges_around(e) for e in phases["forward"] if e.name == f"aten::{name}"] for name in OPS}
        assert around == {"mm": [['layer "%s"', "product"]] * 3, "tanh": [['layer "%s"']] * 3}
    assert sum(event.name == "product" for event in phases["backward"]) == 2


OPS = ("mm", "tanh")


def test_collectives_and_ranges_are_named_in_both_phases(on_four):
    on_four(check_profile)


def test_ranges_change_neither_the_plan_nor_a_function_without_them():
    x = sl.shard(randn(4, 4), "<dp: S(0)>", sl.Mesh.simulated({"dp": 2}))
    plan = sl.shard_fn(lambda x: layer(layer(x, x), x)).plan(x)
    assert str(plan).count("y = x @ w.T") == 1 and "ranges" in plan.code
    assert "ranges" not in sl.shard_fn(torch.tanh).plan(x).code
