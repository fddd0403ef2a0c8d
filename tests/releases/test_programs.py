"""Programs that were written for release 0.1.0 keep working: its manual's examples, names, arguments and flags."""

import functools
import inspect
import json
import pathlib
import runpy

import pytest
import torch

import shardlang as sl
from tests.releases.v1.write import command_line, parameters, seeded_mesh, shard_net

V1 = pathlib.Path(__file__).parent / "v1"
API = json.loads((V1 / "api.json").read_text())
POSITIONAL = {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"}
VARIADIC = {"VAR_POSITIONAL", "VAR_KEYWORD"}


@pytest.mark.parametrize(
    "page", ["api", "language", "modules", "ops", "performance", "plans", "pytorch", "readme", "testing"]
)
def test_an_example_of_the_released_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        assert runpy.run_path(str(V1 / "programs" / f"{page}.py"), run_name="__main__")["sl"] is sl
    finally:
        sl.set_mesh(None)


def broken_parameters(released, current):
    """The parameters that make a released call fail, or mean something else."""
    broken, matched = [], []
    for index, (name, kind, *default) in enumerate(released):
        if kind in VARIADIC:
            found = [p for p in current if p[1] == kind and (kind == "VAR_KEYWORD" or current.index(p) == index)]
        elif kind == "POSITIONAL_ONLY":
            found = [p for p in current[index : index + 1] if p[1] in POSITIONAL]
        elif kind == "POSITIONAL_OR_KEYWORD":
            found = [p for p in current[index : index + 1] if p[:2] == [name, kind]]
        else:
            found = [p for p in current if p[0] == name and p[1] in (kind, "POSITIONAL_OR_KEYWORD")]
        matched += found
        if not found or (default and found[0][2:] != default):
            broken.append(name)
    return broken + [p[0] for p in current if p not in matched and p[1] not in VARIADIC and not p[2:]]


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        (lambda x, dim=0, new=1, *, seed=0, other=2: None, []),
        (lambda x, dim=1, *, seed=0: None, ["dim"]),
        (lambda x, axis=0, *, seed=0: None, ["dim"]),
        (lambda x, new=1, dim=0, *, seed=0: None, ["dim"]),
        (lambda x, dim=0, *, new: None, ["seed", "new"]),
    ],
)
def test_only_an_added_optional_parameter_counts_as_compatible(current, broken):
    assert broken_parameters(parameters(lambda x, dim=0, *, seed=0: None), parameters(current)) == broken


NEW_DEFAULTS = {"Mesh.distributed": ["check_ranks"], "Mesh.from_device_mesh": ["check_ranks"]}
"""Ranks are now checked by default, which stops only programs with wrong results. True and False are as before."""


@pytest.mark.parametrize("name", API["names"])
def test_a_released_name_takes_the_same_arguments(name):
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, sl)
    assert last in (owner.__all__ if inspect.ismodule(owner) else dir(owner))
    if (released := API["names"][name]) is not None:
        assert broken_parameters(released, parameters(getattr(owner, last))) == NEW_DEFAULTS.get(name, [])


def test_the_tuning_options_keep_their_names_and_defaults():
    """The released signatures show them only as `**tuning` and `**options`."""
    defaults = {"bucket_mb": 25, "overlap": True, "regather_weights": True, "regather_activations": False}

    def layers(x: "<tp: S(0)>", weights: "<dp: R, tp: S(1)>"):
        for weight in weights:
            x = sl.reshard((x @ weight).tanh(), "<tp: S(0)>")
        return x.sum()

    def planned(**options):
        plan = sl.shard_fn(layers, **options).plan(x, weights)
        return plan.code, [(c.kind, c.bytes) for c in plan.collectives]

    with sl.Mesh.abstract({"dp": 2, "tp": 2}):
        x = sl.shard(torch.empty(8, 2048, device="meta"), "<dp: S(0), tp: S(0)>")
        weights = [torch.empty(2048, 2048, device="meta", requires_grad=True) for _ in range(32)]
        weights = sl.shard(weights, "<dp: S(0), tp: S(1)>")
        unset = planned()
        assert planned(**defaults, compile=False) == unset
        for name, default in defaults.items():
            assert planned(**{name: 50 if name == "bucket_mb" else not default}) != unset, name


def test_a_sharded_module_keeps_its_attributes():
    mesh = seeded_mesh()
    model = shard_net(mesh, "local")
    assert (list(model.sharded_buffers), model.mesh) == (["calls"], mesh)
    assert list(model.params) == [name for name, _ in model.module.named_parameters()]


@pytest.mark.parametrize("example", API["flags"])
def test_a_released_command_takes_the_same_flags(example):
    parser = command_line(example)
    for flag, (nargs, default) in API["flags"][example].items():
        value = 3 if isinstance(default, int) else "dp=3"
        assert getattr(parser.parse_args([]), flag[2:]) == default
        given = [flag, str(value), *(["tp=2"] if nargs else [])]
        assert getattr(parser.parse_args(given), flag[2:]) == ([value, "tp=2"] if nargs else value)
