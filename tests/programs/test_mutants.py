"""The random programs bite: each rule and each backward collective that is broken on purpose is caught."""

import contextlib
import functools
from unittest import mock

import attrs
import pytest
import torch
import torch.distributed as dist

from shardlang.communication.bucket_buffer import BucketBuffer
from shardlang.communication.simulator import Simulator
from shardlang.rules.table import RULES, aten, look_up
from shardlang.tracing.inference import sharding_propagation
from tests.programs import generator, real_ranks
from tests.programs.faults import outcome, smallest
from tests.programs.program import Program

PROGRAMS = 400


@contextlib.contextmanager
def broken_rule(op, change):
    """`change` gives the fields to replace in the op's `Factoring`."""
    real = look_up(RULES, op)
    sharding_propagation.forget()
    try:
        with mock.patch.dict(RULES, {op: lambda call: attrs.evolve(real(call), **change(call))}):
            yield
    finally:
        sharding_propagation.forget()


def broken_backward(source, target, change):
    """`change` alters the backward of every step from the kind `source` to the kind `target`."""
    real = Simulator.step

    def step(simulator, function, forward, backward):
        transfers = [part.transfer for part in forward.parts]
        kinds = {(t.source.kind(axis), t.target.kind(axis)) for t in transfers for axis in t.axes}
        if backward and kinds == {(source, target)}:
            backward = BucketBuffer([change(transfer.dual) for transfer in transfers], forward.first.coords)
        return real(simulator, function, forward, backward)

    return mock.patch.object(Simulator, "step", step)


def as_linear(call):
    return {"linear": call.operands}


def on_each_shard_alone(call):
    return {"when_split": (), "whole": ()}


def without_the_sum(step):
    return attrs.evolve(step, source=step.source.with_kind(step.axes, "R"))


def kept_everywhere(step):
    return attrs.evolve(step, target=step.target.with_kind(step.axes, "R"))


def not_inverted(step):
    return attrs.evolve(step, pairs=tuple((to, start) for start, to in step.pairs))


def catch(mutant, word="", test=Program.hold, generate=generator.numbered):
    """A program that is right, but fails a comparison under the mutant; and that failure."""
    for seed in range(PROGRAMS):
        if word in (program := attrs.evolve(generate(seed), later=())).source:
            with mutant():
                kind = outcome(program, test)
            assert not kind.startswith(("RankError", "TimeoutError")), kind
            if kind.startswith("AssertionError") and outcome(program, test) == "right":
                return program, kind
    pytest.fail(f"None of {PROGRAMS} programs caught it.")


RULE_MUTANTS = {
    "tanh passes a pending sum on": (aten.tanh.default, as_linear, "tanh"),
    "every rank adds a number to its term": (aten.add.Tensor, as_linear, " + "),
    "every rank adds the bias": (aten.linear.default, on_each_shard_alone, "linear"),
    "mean is a sum of the ranks' means": (aten.mean.dim, on_each_shard_alone, "mean"),
    "softmax normalises each shard": (aten.softmax.int, on_each_shard_alone, ".softmax"),
    "logsumexp adds up the shards' own": (aten.logsumexp.default, on_each_shard_alone, "logsumexp"),
    "cumsum starts again on each rank": (aten.cumsum.default, on_each_shard_alone, "cumsum"),
}


@pytest.mark.parametrize("name", RULE_MUTANTS)
def test_a_broken_rule_is_caught(name):
    op, change, word = RULE_MUTANTS[name]
    catch(functools.partial(broken_rule, op, change), word)


BACKWARD_MUTANTS = {
    "I to R skips its all-reduce": ("I", "R", without_the_sum, ""),
    "P to R skips its all-reduce": ("P", "R", without_the_sum, ""),
    "S to R slices in place of a reduce-scatter": ("S", "R", without_the_sum, ""),
    "R to I keeps the gradient on every rank": ("R", "I", kept_everywhere, ""),
    "ppermute sends the gradient the same way": ("V", "V", not_inverted, "ppermute"),
}


@pytest.mark.parametrize("name", BACKWARD_MUTANTS)
def test_a_broken_backward_collective_is_caught_in_a_gradient(name):
    *mutation, word = BACKWARD_MUTANTS[name]
    _, kind = catch(functools.partial(broken_backward, *mutation), word)
    assert "the gradient of" in kind


def test_a_fault_is_cut_down_to_a_program_that_still_shows_it():
    mutant = functools.partial(broken_rule, aten.softmax.int, on_each_shard_alone)
    program, kind = catch(mutant, ".softmax")
    with mutant():
        small = smallest(program, Program.hold)
        assert outcome(small, Program.hold) == kind
    assert len(small.body) < len(program.body) and len(small.results) == 1 and ".softmax" in small.source


def taking_the_maximum(real, group, tensors, _):
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    return real(group, tensors, options)


def with_a_call_of_its_own(real, group, tensors, options):
    real(group, [torch.zeros(1)], dist.AllreduceOptions()).wait()
    return real(group, tensors, options)


def under(all_reduce, function, *args):
    real = dist.ProcessGroup.allreduce
    with mock.patch.object(dist.ProcessGroup, "allreduce", lambda *call: all_reduce(real, *call)):
        return function(*args)


@pytest.mark.parametrize(
    ("all_reduce", "message"), [(taking_the_maximum, "not close"), (with_a_call_of_its_own, "not the plan's")]
)
def test_a_broken_collective_on_real_ranks_is_caught(ranks, all_reduce, message):
    mutant = functools.partial(mock.patch.object, ranks, "run", functools.partial(ranks.run, under, all_reduce))
    generate = functools.partial(generator.generate, meshes=real_ranks.MESHES)
    _, kind = catch(mutant, "linear", functools.partial(real_ranks.agree, ranks), generate)
    assert message in kind
