"""`check`: runs a `shard_fn` and its undecorated function, forward and backward, and compares them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlang import trees
from shardlang.api.dtensors import from_dtensor
from shardlang.api.shard_fn import ShardFn
from shardlang.dtensor.importing import piece_axes
from shardlang.errors import refuse
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout, resolve
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh, required_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import Body, is_tensor
from shardlang.testing.comparing import TOLERANCES, Comparison
from shardlang.testing.gradients import check_gradients
from shardlang.testing.pieces import Everywhere, Pair, Pieces, place, scatter
from shardlang.testing.reference import Reference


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
        args: Whole tensors, which are sharded as the signature says, `Sharded` values, DTensors and static
            arguments. A whole tensor for a `V` parameter is cut along dimension 0.
            Those that require a gradient get it checked.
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
    # Use a copy, which has its own cache, and does not warn about the many shapes that a property test tries.
    return check_with_cache(ShardFn(fn._body, warns=False), args, kwargs or {}, mesh, rtol, atol, seed)


def check_with_cache(
    fn: ShardFn,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mesh: Mesh | None,
    rtol: float | None,
    atol: float | None,
    seed: int,
) -> Any:
    """`check`, with whatever traces `fn` has from earlier calls."""
    body = fn._body
    mesh = copy.copy(_mesh_of(mesh, list(trees.leaves((args, kwargs)))))
    inputs: list[Pair] = []
    bound = body.signature.bind(args, dict(kwargs), functools.partial(_argument, mesh, inputs))

    def call() -> Any:
        mesh.manual_seed(seed)
        with mesh:
            return fn(*bound.args, **bound.kwargs)

    with torch.random.fork_rng([mesh.device] * (mesh.device.type == "cuda")):
        results = call()
        _refuse_sharded_closure(fn)
        outputs = _outputs(Reference(body, mesh, bound.args, bound.kwargs, _by_id(inputs)), inputs, results, seed)
        dtypes = [pair.sharded.dtype for pair in (*inputs, *outputs)]
        comparison = Comparison(_title(body, mesh), _tolerance(body, mesh, dtypes) if rtol is None else rtol, atol)
        for output in outputs:
            comparison.hold(f"the {output.path}", Everywhere.of(output.sharded), output.pieces)
        check_gradients(comparison, mesh, inputs, outputs, seed)
        for pair in inputs:
            comparison.hold(f"the argument {pair.path} after the call", Everywhere.of(pair.sharded), pair.pieces)
        again = _by_path(call())
        for output in outputs:
            comparison.hold(f"the {output.path} of a second call", Everywhere.of(again[output.path]), output.pieces)
    return trees.map_leaves(lambda leaf: leaf.detach() if is_tensor(leaf) else leaf, results)


def _mesh_of(mesh: Mesh | None, leaves: Sequence[Any]) -> Mesh:
    brought = [leaf.mesh for leaf in leaves if isinstance(leaf, Sharded)]
    brought += [from_dtensor(leaf.detach()).mesh for leaf in leaves if isinstance(leaf, DTensor)]
    mesh = required_mesh(brought[0] if mesh is None and brought else mesh)
    if mesh.backend.kind == "abstract":
        raise refuse("An abstract mesh only plans, so there is nothing to check.", "Use sl.Mesh.simulated(...).")
    return mesh


def _refuse_sharded_closure(fn: ShardFn) -> None:
    if fn._latest and any(isinstance(tensor, Sharded | DTensor) for tensor in fn._latest.closed_over):
        what = f"{fn._body.signature.name}() closes over a sharded value, so it cannot run on one device."
        raise refuse(what, "To check it, pass that value as an argument.")


def _title(body: Body, mesh: Mesh) -> str:
    return f"{body.signature.name}() on {mesh.backend.shape}"


def _by_id(inputs: Sequence[Pair]) -> dict[int, Pieces]:
    return {id(pair.sharded): pair.pieces for pair in inputs}


def _tolerance(body: Body, mesh: Mesh, dtypes: list[torch.dtype]) -> float:
    kind = mesh.device.type
    dtypes = [*dtypes, *filter(None, (body.options.reduce_dtype, body.options.grad_reduce_dtype)), torch.float64]
    dtypes += [torch.get_autocast_dtype(kind)] * torch.is_autocast_enabled(kind)
    return max(TOLERANCES.get(dtype.to_real(), 0) for dtype in dtypes)


def _argument(mesh: Mesh, inputs: list[Pair], leaf: Any, wanted: Type | None, path: str) -> Any:
    """Returns a new `Sharded` leaf for a tensor argument, and appends it to `inputs` with a copy for the reference."""
    if not is_tensor(leaf):
        return leaf
    if isinstance(leaf, DTensor):
        leaf = from_dtensor(leaf, mesh, Type((axis, Placement(kind)) for axis, kind in piece_axes(leaf, wanted, mesh)))
    if isinstance(leaf, Sharded):
        if leaf.mesh != mesh:
            raise refuse(f"The argument {path} is on {leaf.mesh}, but the check runs on {mesh}.")
        shards = [shard.detach().clone().requires_grad_(leaf.requires_grad) for shard in leaf.shards]
        sharded, pieces = Sharded(mesh, leaf.spec, shards), Everywhere.of(leaf).pieces()
    else:
        pieces = {(): leaf.detach()}
        sharded = scatter(pieces, _layout(leaf, wanted or Type(), mesh, path), mesh, leaf.requires_grad)
    reference_copies = {
        at: piece.to(mesh.device, copy=True).requires_grad_(leaf.requires_grad) for at, piece in pieces.items()
    }
    inputs.append(Pair(path, sharded, reference_copies))
    return sharded


def _layout(whole: torch.Tensor, wanted: Type, mesh: Mesh, path: str) -> Layout:
    """The layout in which to shard a whole argument: `wanted`, with each `V` axis as a split of dimension 0."""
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


def _outputs(reference: Reference, inputs: Sequence[Pair], results: Any, seed: int) -> list[Pair]:
    """Runs the reference, and pairs its results with those on the mesh."""
    got, mesh = _by_path(results), reference.mesh
    values = [*(pair.sharded for pair in inputs), *(leaf for leaf in got.values() if isinstance(leaf, Sharded))]
    results_at = reference.run({axis for value in values for axis in value.spec.layout.axes("V")}, seed)
    grid, title = mesh.backend.shape, _title(reference.body, mesh)
    origin, outputs = dict.fromkeys(grid.axes, 0), []
    if list(got) != list(paths := _by_path(results_at(origin))):
        raise AssertionError(f"{title}: it returns {list(got)}, but on one device {list(paths)}.")
    for path, leaf in got.items():
        if isinstance(leaf, Sharded):
            layout = leaf.spec.layout
            places = grid.members(origin, layout.axes("V"))
            outputs.append(Pair(path, leaf, {place(layout, c): _by_path(results_at(c))[path] for c in places}))
        elif leaf != (want := _by_path(results_at(mesh.backend.coords[0]))[path]):
            raise AssertionError(f"{title}: the {path} is {leaf!r}, but on one device {want!r}.")
    return outputs
