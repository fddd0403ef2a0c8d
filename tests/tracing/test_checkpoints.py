"""Activation checkpoints inside and around a shard_fn."""

import collections
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import shardlang as sl
from tests.ranks import counting
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})
TYPES = ("<dp: S(0)>", "<tp: S(0)>", "<tp: S(1)>")
KINDS = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


def block(x, up, down):
    return x + F.linear(F.linear(x, up).tanh(), down)


def once(keep, x, up, down):
    return keep(block, x, up, down)


def in_a_row(keep, x, up, down):
    return keep(block, keep(block, x, up, down), up, down) * x


def nested(keep, x, up, down):
    return keep(lambda x: block(keep(block, x * 2, up, down).sin(), up, down), x)


def with_an_unused_result(keep, x, up, down):
    return keep(lambda x: (block(x, up, down), block(x.cos(), up, down), x.argmax(0), "text"), x)[0]


def with_a_pending_result(keep, x, up, down):
    return keep(lambda x: F.linear(F.linear(x, up), down), x).relu()


def with_a_write(keep, x, up, down):
    def doubled(x):
        y = block(x, up, down)
        y[:, 1].mul_(2)
        return y

    return keep(doubled, x)


def with_a_detached_input(keep, x, up, down):
    y = keep(block, x, up, down).tanh()
    return keep(lambda x, y: block(x, up, down) * y.detach(), x, y)


def with_a_detached_result(keep, x, up, down):
    return block(x, up, down) * keep(block, x.cos(), up, down).detach()


def with_one_result_detached(keep, x, up, down):
    kept, cut = keep(lambda x: (block(x, up, down), block(x.cos(), up, down)), x)
    return kept * cut.detach()


PROGRAMS = [once, in_a_row, nested, with_an_unused_result, with_a_pending_result, with_a_write]
PROGRAMS += [with_a_detached_input, with_a_detached_result, with_one_result_detached]


def compare(program, reentrant, mesh, rows):
    """Asserts one device's values and gradients, and returns the planned and the counted collectives."""
    wholes = randn(rows, 4), randn(6, 4), randn(4, 6)
    expected = program(lambda function, *args: function(*args), *wholes)
    expected.sum().backward()
    args = [sl.shard(whole.detach().requires_grad_(), type, mesh) for whole, type in zip(wholes, TYPES)]
    fn = sl.shard_fn(functools.partial(program, functools.partial(checkpoint, use_reentrant=reentrant)))
    with counting() as calls:
        result = fn(*args)
        torch.autograd.backward(result.shards, [torch.ones_like(shard) for shard in result.shards])
    torch.testing.assert_close([result.full(), *(a.grad.full() for a in args)], [expected, *(w.grad for w in wholes)])
    return [collections.Counter(call.kind for call in listed) for listed in (fn.plan(*args).collectives, calls)]


@KINDS
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_checkpoint_changes_no_value_and_no_gradient(program, reentrant):
    compare(program, reentrant, MESH, 3)


def compare_on_ranks(reentrant):
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    return {program.__name__: compare(program, reentrant, mesh, 1) for program in PROGRAMS}


@KINDS
def test_real_ranks_run_the_plans_collectives_though_some_hold_nothing(ranks, reentrant):
    for counts in ranks.run(compare_on_ranks, reentrant, timeout=60):
        assert {name: (planned, called) for name, (planned, called) in counts.items() if planned != called} == {}


@KINDS
def test_weights_that_functional_call_passes_get_their_gradients(reentrant):
    class Net(torch.nn.Module):
        def __init__(self, keep):
            super().__init__()
            self.keep = keep
            self.block = torch.nn.Sequential(
                torch.nn.Linear(4, 6, False), torch.nn.Tanh(), torch.nn.Linear(6, 4, False)
            )

        def forward(self, x):
            return self.keep(lambda x: self.block(x).sin(), x)

    kept, plain = Net(functools.partial(checkpoint, use_reentrant=reentrant)), Net(lambda function, x: function(x))

    def run(x, up, down):
        # One device's own checkpoint would recompute with the module's weights, after the call has put them back.
        return functional_call(
            kept if sl.axis_size("tp") > 1 else plain, {"block.0.weight": up, "block.2.weight": down}, x
        )

    _, plan = agrees(run, MESH, *zip((randn(3, 4), randn(6, 4), randn(4, 6)), TYPES))
    assert any("checkpoint repeats" in collective.reason for collective in plan.collectives)
    assert all(parameter.grad is None and type(parameter) is torch.nn.Parameter for parameter in kept.parameters())


def test_a_checkpoint_saves_only_its_inputs():
    def saved(function):
        sizes = []
        x = sl.shard(randn(8, 4), "<dp: S(0)>", sl.Mesh.simulated({"dp": 2}))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            sl.shard_fn(function)(x)
        return sum(sizes)

    layers = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(6)))
    assert saved(lambda x: layers(x)) == 6 * 32
    assert saved(lambda x: checkpoint(layers, x, use_reentrant=False)) == 32
    assert saved(lambda x: checkpoint_sequential(layers, 2, x, use_reentrant=True)) == 32 + 3 * 32


def test_nothing_is_repeated_without_gradients():
    function = functools.partial(checkpoint, lambda *args: block(*args).tanh(), use_reentrant=False)
    _, plan = agrees(function, MESH, *zip((t.detach() for t in (randn(3, 4), randn(6, 4), randn(4, 6))), TYPES))
    assert kinds(plan, "forward") == ["all_reduce"] and kinds(plan, "backward") == []


@pytest.mark.parametrize("marked", [False, True])
def test_a_reentrant_checkpoint_needs_an_input_with_a_gradient_as_on_one_device(marked, recwarn):
    def function(x, w):
        return checkpoint(lambda h: h * w, (x * 2).requires_grad_(marked).sin(), use_reentrant=True)

    result, _ = agrees(function, MESH, (randn(3, 4).detach(), "<dp: S(0)>"), (randn(4), "<tp: S(0)>"))
    assert result.requires_grad == marked
    assert sum("Gradients will be None" in str(warning.message) for warning in recwarn) == (0 if marked else 2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"use_reentrant": False, "context_fn": lambda: (torch.no_grad(), torch.no_grad())}, "context_fn"),
        ({"use_reentrant": True}, "inside a list or a dict"),
    ],
)
def test_a_checkpoint_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_fn(lambda x: checkpoint(lambda x: {"y": x * 2}, x, **options))(sl.shard(randn(4), "<>", MESH))


def around_a_call(reentrant, mesh=None):
    mesh = mesh or sl.Mesh.distributed({"dp": 2, "tp": 2})
    fn = sl.shard_fn(lambda x, w: (x.sin() @ w).sum(0), in_types=("<dp: S(0), tp: S(1)>", "<tp: S(0)>"))
    x, w = randn(1, 4), randn(4, 2)
    with mesh:
        checkpoint(lambda x, w: fn(x, w).full(), x, w, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close((x.grad, w.grad), torch.autograd.grad((x.sin() @ w).sum(), (x, w)))


@KINDS
def test_a_checkpoint_may_stand_around_a_call(ranks, reentrant):
    around_a_call(reentrant, MESH)
    ranks.run(around_a_call, reentrant, timeout=60)
