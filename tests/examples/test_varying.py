"""The examples that each show one kind of parallelism: ring attention, a mixture of experts and a pipeline."""

import collections
import runpy
import sys

import pytest
import torch

import shardlang as sl
from shardlang.examples import demonstration, experts, pipeline, ring_attention
from shardlang.examples.demonstration import demonstrate, random_tensors
from tests.ranks import counting
from tests.reference import kinds


def attention(mesh, length=7, causal=True):
    tensors = random_tensors(mesh, *[(2, 2, length, 4)] * 3)
    return ring_attention.ring_attention, ring_attention.reference, mesh, *tensors, causal


def mixture(mesh, tokens=9):
    return experts.mixture, experts.reference, mesh, *random_tensors(mesh, (tokens, 3), (3, 4), (4, 3, 6), (4, 6, 3))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("size, length", [(1, 5), (3, 6), (3, 7), (4, 5)])
def test_ring_attention_is_attention(size, length, causal):
    demonstrate(*attention(sl.Mesh.simulated({"cp": size}), length, causal))


@pytest.mark.parametrize("size, tokens", [(1, 6), (2, 8), (3, 9), (4, 9)])
def test_the_mixture_routes_as_one_device(size, tokens):
    demonstrate(*mixture(sl.Mesh.simulated({"ep": size}), tokens))


@pytest.mark.parametrize("size", [1, 3])
def test_the_pipeline_is_its_model(size, capsys):
    pipeline.demonstrate(sl.Mesh.simulated({"pp": size}))
    assert ("1f1b over 3 stages" in capsys.readouterr().out) == (size == 3)


@pytest.mark.parametrize(
    "case, axis, types",
    [
        (attention, "cp", ["<dp: S(0), tp: S(1), cp: S(2)>"] * 3),
        (mixture, "ep", ["<ep: S(0)>", "<>", "<ep: S(0), tp: S(2)>", "<ep: S(0), tp: S(1)>"]),
    ],
)
def test_an_example_composes_with_data_and_tensor_parallelism(case, axis, types):
    fn, reference, mesh, *args = case(sl.Mesh.simulated({"dp": 2, "tp": 2, axis: 2}))
    sharded = [sl.shard(arg, type, mesh) for arg, type in zip(args, types)]
    result, expected = fn(*sharded, *args[len(types) :]).full(), reference(*args)
    (result.sin().sum() + expected.sin().sum()).backward()
    torch.testing.assert_close(
        [result, *(x.grad.full() for x in sharded)], [expected, *(x.grad for x in args[: len(types)])]
    )
    assert "all_gather" not in kinds(fn.plan(*sharded, *args[len(types) :]), "forward")


@pytest.mark.parametrize("case", [attention, mixture])
def test_an_example_is_the_plain_function_without_a_mesh(case):
    fn, reference, _, *args = case(sl.Mesh.simulated({"other": 1}))
    torch.testing.assert_close(fn(*args), reference(*args))


def on_ranks(case, axis):
    fn, reference, mesh, *args = case(sl.Mesh.distributed({axis: 4}))
    demonstrate(fn, reference, mesh, *args)
    with mesh, counting() as calls:
        fn(*args).local.sum().backward()
        return fn.plan(*args).collectives, len(calls)


@pytest.mark.parametrize(
    "case, axis, forward",
    [
        (attention, "cp", {"ppermute": 3}),
        (mixture, "ep", {"all_to_all": 3}),
    ],
)
def test_real_ranks_match_one_device_and_the_plan(ranks, case, axis, forward):
    for planned, called in ranks.run(on_ranks, case, axis, timeout=60):
        assert collections.Counter(c.kind for c in planned if c.phase == "forward") == forward
        assert len(planned) == called


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", ["ring_attention", "experts", "pipeline"])
def test_an_example_runs_as_a_command(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--ranks", "2"])
    runpy.run_module(f"shardlang.examples.{name}", run_name="__main__")
    assert "differ from one device's by at most" in capsys.readouterr().out


def test_too_many_ranks_get_a_message_and_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pipeline", "--ranks", "5000"])
    with pytest.raises(SystemExit):
        demonstration.command_line_mesh("pipeline", "pp", None)
    assert capsys.readouterr().err.endswith("the simulator's limit is 1,024.\n")
