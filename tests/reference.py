"""Compares a function on a mesh with the same function on one device, without `shardlang.testing`."""

import torch

import shardlang as sl


def randn(*shape, seed=0):
    """A float64 leaf that is the same in every process."""
    generator = torch.Generator().manual_seed(seed + 31 * sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def agrees(function, mesh, *pairs, **options):
    """Asserts equal values and gradients for (whole tensor, type) pairs. Returns the result and the plan."""
    wholes = [x.detach().clone().requires_grad_(x.requires_grad) for x, _ in pairs]
    args = [sl.shard(x, type, mesh) for x, type in pairs]
    fn = sl.shard_fn(function, **options)
    expected, result = function(*wholes), fn(*args)
    torch.testing.assert_close(result.full(), expected, rtol=1e-10, atol=1e-10, equal_nan=True)
    assert result.requires_grad == expected.requires_grad
    if expected.requires_grad:
        cotangent = randn(*expected.shape, seed=7).detach().to(expected.dtype)
        expected.backward(cotangent)
        result.backward(cotangent)
        for whole, arg in zip(wholes, args):
            gradient = None if arg.grad is None else arg.grad.full()
            torch.testing.assert_close(gradient, whole.grad, rtol=1e-10, atol=1e-10)
    return result, fn.plan(*args)


def kinds(plan, phase):
    return [collective.kind for collective in plan.collectives if collective.phase == phase]


def without_a_rule(plan):
    """The ops among the plan's fallbacks that have no sharding rule."""
    return [note.split()[0] for note in plan.fallbacks if "whose rule" not in note]
