"""`check`: runs a `shard_fn` and its undecorated function, forward and backward, and compares them."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import trees
from shardlang.api.entering import Body, is_tensor
from shardlang.api.shard_fn import ShardFn
from shardlang.errors import refuse
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout, resolve
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh, required_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.testing.comparing import TOLERANCES, Comparison
from shardlang.testing.pieces import Everywhere, Pieces, place, scatter
from shardlang.testing.reference import Reference, in_backward, one_device


@attrs.frozen(eq=False)
class _Pair:
    """An argument or a result, on the mesh and in the reference."""

    path: str
    sharded: Sharded
    pieces: Pieces


def check(
    fn: Any,
    /,
    *args: Any,
    mesh: Mesh | None = None,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> Any:
    """Raises `AssertionError` unless `fn` on a mesh has the values and gradients of its function on one device.

    Replicas must agree too. It returns the results of `fn`, detached, and changes no argument and no `.grad`.
    On a distributed mesh every process calls it with the same whole tensors, and all of them raise or none.

    Args:
        args: Whole tensors, which are sharded as the signature says, `Sharded` values, and static arguments. A
            whole tensor for a `V` parameter is cut along dimension 0. Those that require a gradient get it checked.
        mesh: By default that of the sharded arguments, or the mesh in force.
        kwargs: The keyword arguments of `fn`.
        rtol: By default that of the coarsest dtype among the arguments and results.
        atol: By default `rtol` times the largest element of each reference tensor.
        seed: Seeds the cotangents, which are random, and the random ops of a function with `rng="whole"`.
    """
    if isinstance(fn, functools.partial) and isinstance(fn.func, ShardFn):
        fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **(kwargs or {})}
    if not isinstance(fn, ShardFn):
        raise refuse(f"sl.testing.check takes a shard_fn, but got {fn!r}.", "Wrap it in sl.shard_fn(...).")
    body, given = fn._body, [leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, Sharded)]
    mesh = copy.copy(required_mesh(given[0].mesh if mesh is None and given else mesh))
    if mesh.backend.kind == "abstract":
        raise refuse("An abstract mesh only plans, so there is nothing to check.", "Use sl.Mesh.simulated(...).")
    mesh.manual_seed(seed)
    inputs: list[_Pair] = []
    bound = body.signature.bind(args, dict(kwargs or {}), functools.partial(_argument, mesh, inputs))
    with mesh:
        results = fn(*bound.args, **bound.kwargs)
    outputs = _outputs(Reference(body, mesh, bound.args, bound.kwargs, _by_id(inputs)), inputs, results, seed)
    dtypes = [pair.sharded.dtype for pair in (*inputs, *outputs)]
    comparison = Comparison(_title(body, mesh), _tolerance(body, mesh, dtypes) if rtol is None else rtol, atol)
    for output in outputs:
        comparison.hold(f"the {output.path}", Everywhere.of(output.sharded), output.pieces)
    _check_gradients(comparison, inputs, outputs, seed)
    return trees.map_leaves(lambda leaf: leaf.detach() if is_tensor(leaf) else leaf, results)


def _title(body: Body, mesh: Mesh) -> str:
    return f"{body.signature.name}() on {mesh.backend.shape}"


def _by_id(inputs: Sequence[_Pair]) -> dict[int, Pieces]:
    return {id(pair.sharded): pair.pieces for pair in inputs}


def _tolerance(body: Body, mesh: Mesh, dtypes: list[torch.dtype]) -> float:
    kind = mesh.device.type
    dtypes = [*dtypes, body.options.reduce_dtype or torch.float64]
    dtypes += [torch.get_autocast_dtype(kind)] * torch.is_autocast_enabled(kind)
    return max(TOLERANCES.get(dtype.to_real(), 0) for dtype in dtypes)


def _argument(mesh: Mesh, inputs: list[_Pair], leaf: Any, wanted: Type | None, path: str) -> Any:
    """A new leaf on the mesh in place of a tensor, noted in `inputs` with its twin for the reference."""
    if not is_tensor(leaf):
        return leaf
    if isinstance(leaf, Sharded):
        if leaf.mesh != mesh:
            raise refuse(f"The argument {path} is on {leaf.mesh}, but the check runs on {mesh}.")
        shards = [shard.detach().clone().requires_grad_(leaf.requires_grad) for shard in leaf.shards]
        sharded, pieces = Sharded(mesh, leaf.spec, shards), Everywhere.of(leaf).pieces()
    else:
        pieces = {(): leaf.detach()}
        sharded = scatter(pieces, _layout(leaf, wanted or Type(), mesh, path), mesh, leaf.requires_grad)
    twins = {at: piece.to(mesh.device, copy=True).requires_grad_(leaf.requires_grad) for at, piece in pieces.items()}
    inputs.append(_Pair(path, sharded, twins))
    return sharded


def _layout(whole: torch.Tensor, wanted: Type, mesh: Mesh, path: str) -> Layout:
    """As `wanted`, but with each `V` axis an outermost split of dimension 0, which a `V` parameter accepts."""
    grid, subject = mesh.backend.shape, f"The argument {path}"
    layout = resolve(wanted, Layout.whole(grid, whole.ndim), whole.shape, subject)
    for axis in reversed([grid.find(name) for name, placement in wanted.entries if placement.kind == "V"]):
        if axis is not None and not whole.ndim:
            advice = "Give each rank its piece with sl.from_local."
            raise refuse(f"{subject} is <{axis}: V>, and a scalar cannot be cut into pieces.", advice)
        if axis is not None:
            layout = layout.with_split(0, Split(axis, grid.size(axis)), outermost=True)
    return resolve(Type(), layout, whole.shape, subject)


def _by_path(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    trees.map_with_prefix(lambda leaf, _, path: found.setdefault(path, leaf), tree, None, "result")
    return found


def _outputs(reference: Reference, inputs: Sequence[_Pair], results: Any, seed: int) -> list[_Pair]:
    """Runs the reference, and pairs its results with those on the mesh."""
    got, mesh = _by_path(results), reference.mesh
    values = [*(pair.sharded for pair in inputs), *(leaf for leaf in got.values() if isinstance(leaf, Sharded))]
    with _seeded(reference.body, mesh, seed):
        results_at = reference.run({axis for value in values for axis in value.spec.layout.axes("V")})
    grid, title = mesh.backend.shape, _title(reference.body, mesh)
    origin, outputs = dict.fromkeys(grid.axes, 0), []
    if list(got) != list(paths := _by_path(results_at(origin))):
        raise AssertionError(f"{title}: it returns {list(got)}, but on one device {list(paths)}.")
    for path, leaf in got.items():
        if isinstance(leaf, Sharded):
            layout = leaf.spec.layout
            places = grid.members(origin, layout.axes("V"))
            outputs.append(_Pair(path, leaf, {place(layout, c): _by_path(results_at(c))[path] for c in places}))
        elif leaf != (want := _by_path(results_at(mesh.backend.coords[0]))[path]):
            raise AssertionError(f"{title}: the {path} is {leaf!r}, but on one device {want!r}.")
    return outputs


@contextlib.contextmanager
def _seeded(body: Body, mesh: Mesh, seed: int) -> Iterator[None]:
    on_gpu = mesh.device.type == "cuda"
    generator = torch.cuda.default_generators[mesh.device.index] if on_gpu else torch.default_generator
    before, start = generator.get_state(), generator.manual_seed(seed).get_state()
    try:
        yield
        if not body.options.whole_rng and not torch.equal(start, generator.get_state()):
            what = f"{body.signature.name}() draws random numbers, and each shard draws others than one device."
            raise refuse(what, 'Check it with rng="whole", or with its random ops switched off.')
    finally:
        generator.set_state(before)


def _leaves(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors in which backward from `roots` leaves a gradient."""
    todo = [root.grad_fn for root in roots]
    found, seen = [root for root in roots if root.is_leaf], set()
    while todo:
        node: Any = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            todo += [before for before, _ in node.next_functions]
    return found


def _backward(roots: Sequence[tuple[torch.Tensor, torch.Tensor]], outside: Sequence[torch.Tensor]) -> list[Any]:
    """Runs backward, and returns the gradients of `outside`, whose `.grad` stay as they were."""
    before = [tensor.grad for tensor in outside]
    try:
        for tensor in outside:
            tensor.grad = None
        torch.autograd.backward([root for root, _ in roots], [seed for _, seed in roots], retain_graph=True)
        return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense() for tensor in outside]
    finally:
        for tensor, gradient in zip(outside, before):
            tensor.grad = gradient


def _check_gradients(comparison: Comparison, inputs: Sequence[_Pair], outputs: Sequence[_Pair], seed: int) -> None:
    generator, ours, theirs = torch.Generator().manual_seed(seed), [], []
    for output in outputs:
        value, layout = output.sharded, output.sharded.spec.layout
        if any(piece.requires_grad for piece in output.pieces.values()) != value.requires_grad:
            what = f"has requires_grad={value.requires_grad}, but on one device it is {not value.requires_grad}."
            raise comparison.fail(f"the {output.path}", layout, what)
        if value.requires_grad:
            draw = functools.partial(torch.randn, generator=generator, dtype=value.dtype, device="cpu")
            seeds = {at: draw(piece.shape).to(piece.device) for at, piece in output.pieces.items()}
            theirs += [(piece, seeds[at]) for at, piece in output.pieces.items() if piece.requires_grad]
            ours += zip(value.shards, scatter(seeds, layout.dual, value.mesh).shards)
    if not ours:
        return
    own = {id(tensor) for pair in inputs for tensor in (*pair.sharded.shards, *pair.pieces.values())}
    outside = list({id(t): t for t in _leaves([root for root, _ in (*theirs, *ours)]) if id(t) not in own}.values())
    with one_device(in_backward):
        expected = _backward(theirs, outside)
    got, mesh = _backward(ours, outside), outputs[0].sharded.mesh
    for pair in inputs:
        if pair.sharded.requires_grad:
            gradient = pair.sharded.cotangent([_gradient(shard) for shard in pair.sharded.shards])
            wanted = {at: _gradient(piece) for at, piece in pair.pieces.items()}
            comparison.hold(f"the gradient of {pair.path}", Everywhere.of(gradient), wanted)
    for have, want in zip(got, expected):
        gradient = scatter({(): have}, Layout.whole(mesh.backend.shape, have.ndim), mesh)
        subject = f"the gradient of a tensor of shape {list(have.shape)} from outside the function"
        comparison.hold(subject, Everywhere.of(gradient), {(): want})


def _gradient(leaf: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
