"""Runs the same tensor code on plain tensors and on `Sharded` values, and compares all that it returns."""

import torch
from torch.utils import _pytree as pytree

import shardlang as sl

LAYOUTS = [
    ("<a: I>", "<a: I>"),
    ("<a: S(0)>", "<a: S(0)>"),
    ("<a: S(0), b: S(0)>", "<b: S(1)>"),
    ("<a: S(1), b: R>", "<a: I>"),
    ("<a: P, b: S(0, blocks=5)>", "<a: S(0), b: S(1)>"),
]
"""Types for the two operands, whose shape is [5, 6]. So some shards are uneven, and some empty."""


def on_both(ranks, check, *args):
    """Runs `check(mesh, ...)` on a simulated mesh, and on real ranks."""
    on_mesh("simulated", check, *args)
    ranks.run(on_mesh, "distributed", check, *args)


def on_mesh(kind, check, *args):
    with getattr(sl.Mesh, kind)({"a": 2, "b": 2}) as mesh:
        return check(mesh, *args)


def matrix(seed, shape=(5, 6)):
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator, device="cpu").to(torch.get_default_device())


def whole(x):
    """A result as a plain tensor, once every shard has been found to be its part of that."""
    if not isinstance(x, sl.Sharded):
        return x
    full = x.detach().full()
    assert (x.shape, x.dtype) == (full.shape, full.dtype)
    if "P" not in str(x.type):
        expected = sl.shard(full, x.type, x.mesh).shards
        torch.testing.assert_close([shard.detach() for shard in x.shards], expected, equal_nan=True)
    return full


def assert_same(got, expected, label=""):
    got, expected = pytree.tree_leaves(got), pytree.tree_leaves(expected)
    assert len(got) == len(expected), label
    for index, (a, b) in enumerate(zip(got, expected)):
        if isinstance(b, torch.Tensor):
            name = f"{label}, result {index}"
            torch.testing.assert_close(whole(a), b.detach(), msg=lambda text, n=name: f"{n}: {text}")
        else:
            assert a == b, f"{label}, result {index}: {a} is not {b}"


def compare(mesh, program, requires_grad=False):
    """`program(x, y)` must return the same in every layout, and leave the same in its operands and their gradients."""

    def run(x, y):
        return program(x, y), x, y, x.grad, y.grad

    expected = run(*(matrix(seed).requires_grad_(requires_grad) for seed in (0, 1)))
    for types in LAYOUTS:
        operands = [sl.shard(matrix(seed).requires_grad_(requires_grad), t, mesh) for seed, t in enumerate(types)]
        try:
            got = run(*operands)
        except Exception as error:
            raise AssertionError(f"{program.__name__} fails as {types}: {error}") from error
        assert_same(got, expected, f"{program.__name__} as {types}")
