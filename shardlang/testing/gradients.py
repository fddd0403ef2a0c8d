"""Runs backward on the mesh and in the reference, with the same random output gradients, and compares the results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.language.layout import Layout
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.testing.comparing import Comparison
from shardlang.testing.pieces import Everywhere, Pair, Pieces, scatter

Roots = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""The tensors that backward starts from, each with its cotangent."""

_RESULTS_ALONE = 3
"""How many results get a backward pass of their own, before the pass from all results together."""


def _leaves(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The leaf tensors whose `.grad` a backward from `roots` would fill."""
    todo = [root.grad_fn for root in roots]
    found, seen = [root for root in roots if root.is_leaf], set()
    while todo:
        node: Any = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            todo += [before for before, _ in node.next_functions]
    return found


def _gradients(roots: Roots, leaves: Sequence[torch.Tensor]) -> dict[int, torch.Tensor | None]:
    """Runs backward, and returns the gradients of `leaves` by `id`. Their `.grad` stay as they were."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward([root for root, _ in roots], [seed for _, seed in roots], retain_graph=True)
        return {id(leaf): None if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves}
    finally:
        for leaf, gradient in zip(leaves, before):
            leaf.grad = gradient


def check_gradients(
    comparison: Comparison, mesh: Mesh, inputs: Sequence[Pair], outputs: Sequence[Pair], seed: int
) -> None:
    """Compares the gradients from each of the first few results alone, and then from all results together.

    A backward from one result skips part of the graph, so it can be wrong even if the backward from all is right.
    """
    generator, roots = torch.Generator().manual_seed(seed), dict[str, tuple[Roots, Roots]]()
    for output in outputs:
        value, layout = output.sharded, output.sharded.spec.layout
        if any(piece.requires_grad for piece in output.pieces.values()) != value.requires_grad:
            what = f"has requires_grad={value.requires_grad}, but on one device it is {not value.requires_grad}."
            raise comparison.fail(f"the {output.path}", layout, what)
        if value.requires_grad:
            draw = functools.partial(torch.randn, generator=generator, dtype=value.dtype, device="cpu")
            seeds = {at: draw(piece.shape).to(piece.device) for at, piece in output.pieces.items()}
            ours = list(zip(value.shards, scatter(seeds, layout.dual, value.mesh).shards))
            roots[output.path] = ours, [(x, seeds[at]) for at, x in output.pieces.items() if x.requires_grad]
    for path in list(roots)[:_RESULTS_ALONE]:
        _check_backward(comparison, inputs, mesh, f"from the {path}", *roots[path], complete=len(roots) == 1)
    if len(roots) > 1:
        ours, theirs = ([root for side in sides for root in side] for sides in zip(*roots.values()))
        _check_backward(comparison, inputs, mesh, "from all the results", ours, theirs, complete=True)


def _check_backward(
    comparison: Comparison, inputs: Sequence[Pair], mesh: Mesh, origin: str, ours: Roots, theirs: Roots, complete: bool
) -> None:
    """Runs one backward on both sides, and compares the gradients.

    `complete` says that it starts from all results. Otherwise a gradient may be zeros where one device's is None,
    because a collective's backward can give zeros to a tensor that the results do not depend on.
    """
    own = {id(tensor): tensor for pair in inputs for tensor in (*pair.sharded.shards, *pair.pieces.values())}
    outside = {id(t): t for t in _leaves([root for root, _ in (*theirs, *ours)]) if id(t) not in own}
    leaves = [*own.values(), *outside.values()]
    expected, got = _gradients(theirs, leaves), _gradients(ours, leaves)

    def hold(name: str, value: Sharded, pieces: Pieces, tensors_on_mesh: Sequence[torch.Tensor]) -> None:
        have, want = (
            [got[id(tensor_on_mesh)] for tensor_on_mesh in tensors_on_mesh],
            {at: expected[id(piece)] for at, piece in pieces.items()},
        )
        subject, gradient = (
            f"the gradient of {name} {origin}",
            value.cotangent(list(map(_or_zeros, have, value.shards))),
        )
        comparison.hold(subject, Everywhere.of(gradient), {at: _or_zeros(want[at], pieces[at]) for at in pieces})
        # An optimiser skips a weight that has no gradient, and decays one whose gradient is zeros.
        if len(set(mesh.backend.share([found is None for found in have]))) > 1:
            raise comparison.fail(subject, gradient.spec.layout, "is None on some ranks, and not on others.")
        if complete and (have[0] is None) != all(found is None for found in want.values()):
            what = "is None, but not on one device." if have[0] is None else "is zeros, but None on one device."
            raise comparison.fail(subject, gradient.spec.layout, what)

    for pair in inputs:
        if pair.sharded.requires_grad:
            hold(pair.path, pair.sharded, pair.pieces, pair.sharded.shards)
    for tensor in outside.values():
        whole = scatter({(): tensor}, Layout.whole(mesh.backend.shape, tensor.ndim), mesh)
        hold(f"an outside tensor of shape {list(tensor.shape)}", whole, {(): tensor}, [tensor] * len(whole.shards))


def _or_zeros(gradient: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(like) if gradient is None else gradient
