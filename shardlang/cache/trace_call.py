"""Traces an outermost call for one rank: from the caller's arguments to an optimised graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang import trees
from shardlang.cache.call_sizes import Symbols
from shardlang.cache.reads.stages import Place, Stage
from shardlang.cache.updates import Update, in_place, new_contents
from shardlang.cache.weight_groups import weight_groups
from shardlang.dtensor import importing
from shardlang.errors import Source, is_users, refuse
from shardlang.graph.nodes import Graph, Value
from shardlang.graph.per_rank import Extent
from shardlang.language.layout import Layout, Shape
from shardlang.language.sizes import NeedsNumbers, SizeEnv, hides_size, hinted
from shardlang.language.types import Type
from shardlang.passes.eliminate_dead_code import eliminate_dead_code
from shardlang.passes.end_checkpoints_at_stages import end_checkpoints_at_stages
from shardlang.passes.merge_autocasts import merge_autocasts
from shardlang.passes.pipeline import optimise
from shardlang.passes.weights.free_gathered import free_gathered
from shardlang.passes.weights.reduce_at_weights import set_gradient_dtypes
from shardlang.planning.explicit import check_explicit
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import Body, is_tensor
from shardlang.tracing.builder import Trace
from shardlang.tracing.data_dependent.reads import Reads
from shardlang.tracing.lifting import new_input
from shardlang.tracing.modes import running
from shardlang.tracing.reshaping import Copy, written_copies
from shardlang.tracing.retyping import convert
from shardlang.tracing.split_at_source import split_at_source
from shardlang.tracing.tracer import Tracer


@attrs.frozen
class Slot:
    """The place of a tensor among a call's arguments, or among its results."""

    index: int
    plain: bool = False
    """Whether this result is returned as a plain tensor rather than a `Sharded`."""


@attrs.frozen(eq=False)
class Argument:
    """A tensor argument."""

    value: Any
    path: str
    wanted: Type | None


@attrs.frozen(eq=False)
class RankTrace:
    checked: Graph
    """As traced, without dead code. Ranks must agree on this one."""
    graph: Graph
    results: Any
    """What the function returns, with a `Slot` for each tensor."""
    closed_over: tuple[Any, ...]
    """The tensors that follow the arguments among the graph's inputs."""
    size_guards: Mapping[Extent, int]
    named_axes: Mapping[str, set[str]]
    updates: tuple[Update, ...] = ()
    """The inputs that the function writes into. Their new contents are the last outputs."""
    owners: tuple[str, ...] = ()
    """What messages call each of `closed_over`, such as "the parameter bias"."""
    stages: tuple[Stage, ...] = ()
    """One for each read. They are part of `checked`, and `graph` is what runs after them."""
    taken: Mapping[Place, str] = attrs.Factory(dict)
    """The last inputs of `graph`, which stages have computed, and what messages call each."""
    rest: Graph = attrs.Factory(lambda self: self.checked, takes_self=True)
    """`graph` before it was optimised."""
    sizes: SizeEnv = attrs.Factory(SizeEnv)
    copies: tuple[tuple[int, Copy], ...] = ()
    """The copies of inputs that must be copies on one device too, each with its input's place."""


def name_arguments(body: Body, args: Any, kwargs: Any) -> tuple[Any, list[Argument], list[tuple[str, Any]]]:
    """The arguments with a `Slot` for each tensor; the tensors; and the static leaves with their paths."""
    tensors: list[Any] = []
    found: dict[int, Argument] = {}
    statics: list[tuple[str, Any]] = []

    def slot(leaf: Any) -> Any:
        if not is_tensor(leaf):
            return leaf
        tensors.append(leaf)
        return Slot(len(tensors) - 1)

    def note(leaf: Any, wanted: Type | None, path: str) -> Any:
        if isinstance(leaf, Slot):
            found[leaf.index] = Argument(tensors[leaf.index], path, wanted)
        else:
            statics.append((path, leaf))
        return leaf

    slots = trees.map_leaves(slot, (args, kwargs))
    body.signature.bind(slots[0], slots[1], note)
    return slots, [found[index] for index in range(len(tensors))], statics


def describe(
    mesh: Mesh, index: int, value: Any, subject: str = "A tensor from outside the function", wanted: Type | None = None
) -> tuple[torch.Tensor, Shape, Layout]:
    """The local tensor, shape and layout that a plain or sharded value has on the local rank at `index`."""
    if isinstance(value, DTensor):
        value = importing.closed_over(value, mesh, subject)
    if isinstance(value, Sharded):
        if value.mesh != mesh:
            advice = "Move one of them with sl.reshard(..., mesh=)."
            raise refuse(f"{subject} is on {value.mesh}, but this call runs on {mesh}.", advice)
        return value.shards[index], value.spec.shapes[index], value.spec.layout
    grid = mesh.backend.shape
    varying = [axis for name, p in (wanted or Type()).entries if p.kind == "V" and (axis := grid.find(name))]
    if varying and mesh.backend.lock_step:
        raise refuse(
            f"{subject} is a plain tensor, but its signature says <{varying[0]}: V>.",
            'A plain tensor there is "this process\'s piece", and a simulated mesh has every rank in one process.\n'
            f'Split it with sl.shard(..., "<{varying[0]}: S(0)>"), or give each rank its piece with sl.from_local.',
        )
    return value, tuple(value.shape), Layout.whole(grid, value.ndim).with_kind(varying, "V")


def shards_of(tensor: Any, mesh: Mesh) -> Sequence[torch.Tensor]:
    """Each local rank's part of an argument, or of a tensor from outside the function."""
    if isinstance(tensor, DTensor):
        tensor = importing.imported(tensor, mesh)
    return tensor.shards if type(tensor) is Sharded else mesh.backend.fan_out(tensor)


def local_shapes(tensors: Sequence[Any], index: int) -> tuple[Any, ...]:
    """The shapes that the local rank at `index` sees, of those tensors in which ranks may differ."""
    return tuple(tensor.spec.shapes[index % len(tensor.shards)] for tensor in tensors if isinstance(tensor, Sharded))


def trace_rank(
    body: Body,
    mesh: Mesh,
    index: int,
    slots: Any,
    arguments: list[Argument],
    repeats: Sequence[int] | None,
    reader: Any = None,
    symbols: Symbols | None = None,
) -> RankTrace:
    """`repeats` gives, for each argument, the first that is the same tensor. A `Reader` answers reads of values."""
    backend, name = mesh.backend, body.signature.name
    trace = Trace(backend.shape, backend.coords[index], backend.device, functools.partial(describe, mesh, index))
    trace.compiled = body.tuning.compile
    trace.reads = None if body.builtin else Reads()
    call_site, outputs = trace.source, list[Value]()

    def leave(leaf: Any, wanted: Type | None, path: str) -> Any:
        if not isinstance(leaf, Tracer):
            _check_static(leaf, f"The {path} of {name}()")
            if trace.sizes.symbols and hides_size(hinted(leaf)):
                raise NeedsNumbers(body.signature.source)
            return leaf
        value, trace.options = leaf.value, body.options
        kept = [backend.shape.find(axis) for axis, placement in (wanted or Type()).entries if placement.kind == "P"]
        pending = [axis for axis in value.layout.axes("P") if axis not in kept and not body.keeps_pending]
        layout, trace.source = value.layout.with_kind(pending, "I"), trace.origins[value]
        if body.plain_results and not value.shape:
            # A loss goes to every stage. Logits and caches stay where they are.
            layout = layout.with_kind(layout.axes("A"), "I")
        apart = layout.mesh.real(layout.axes("SPA" if backend.kind == "distributed" else "SPAV"))
        if plain := body.plain_results and not apart:
            # A plain tensor's gradient is whole on every rank, as that of an I value is.
            layout = layout.with_kind(layout.axes("RA"), "I")
            if value.requires_grad:
                # But where each process uses it with a batch of its own, their gradients are summed.
                layout = layout.with_kind([axis for axis in body.piece_axes if layout.kind(axis) == "I"], "R")
        fix = (
            f'Declare the result "{layout.type_on(pending)}", or "{value.layout.type_on(pending)}" to leave it pending.'
        )
        outputs.append(convert(trace, value, layout, f"{path} of {name}()", fix))
        return Slot(len(outputs) - 1, plain)

    def checked(graph: Graph) -> Graph:
        graph = attrs.evolve(graph, tuning=body.tuning)
        check_explicit(graph, name)
        graph = split_at_source(end_checkpoints_at_stages(graph), body.options)
        graph = merge_autocasts(set_gradient_dtypes(graph, len(arguments), trace.gradient_dtypes), trace.under_autocast)
        graph = free_gathered(graph, len(arguments))
        paths = [argument.path for argument in arguments]
        graph = attrs.evolve(graph, weight_groups=weight_groups(graph, paths, trace.weight_groups))
        return _without_call_site(graph, call_site, body.signature.source)

    found = [describe(mesh, index, a.value, f"The argument {a.path} of {name}()", a.wanted) for a in arguments]
    shapes = [shape for _, shape, _ in found]
    if symbols:
        named = {Slot(place): (argument.path, shapes[place]) for place, argument in enumerate(arguments)}
        shape_of = lambda leaf: named[leaf] if isinstance(leaf, Slot) else None  # noqa: E731
        slots, shapes = symbols.apply(trace.sizes, slots, shape_of, body.signature.bind)
    tracers = [
        new_input(trace, local, shape, layout, f"the argument {a.path} of {name}()", not isinstance(a.value, Sharded))
        for a, (local, _, layout), shape in zip(arguments, found, shapes)
    ]
    for later, first in enumerate(repeats or ()):
        if tracers[later].sharding == tracers[first].sharding:
            tracers[later] = tracers[first]
    args, kwargs = trees.map_leaves(lambda leaf: tracers[leaf.index] if isinstance(leaf, Slot) else leaf, slots)
    with reader.attached(trace, checked, tracers) if reader else contextlib.nullcontext(), running(trace):
        results = trees.map_with_prefix(leave, body.enter(trace, args, kwargs), body.signature.result, "result")
        updated = new_contents(trace)
        outputs += updated.values()
    if reader and (stages := tuple(reader.cutter.stages)):
        (rest, taken), graph = reader.cutter.rest(outputs), checked(reader.cutter.whole(outputs))
    else:
        rest = graph = checked(eliminate_dead_code(trace.graph(outputs)))
        stages, taken = (), {}
    closed_over = tuple(tensor for tensor, _ in trace.closed_over.values())
    optimised, updates = in_place(optimise(rest), list(updated), [stage.checked for stage in stages])
    inputs = [*tracers, *(tracer for _, tracer in trace.closed_over.values())]
    strided = {place for place, tracer in enumerate(inputs) if tracer.memory.counts_on_strides}
    updates = tuple(attrs.evolve(update, needs_contiguous=update.index in strided) for update in updates)
    owners = tuple(tracer.memory.owner for _, tracer in trace.closed_over.values())
    return RankTrace(
        graph,
        optimised,
        results,
        closed_over,
        trace.size_guards,
        trace.named_axes,
        updates,
        owners,
        stages,
        taken,
        rest,
        trace.sizes,
        tuple((place, copy) for place, tracer in enumerate(inputs) for copy in written_copies(tracer)),
    )


def _without_call_site(graph: Graph, call_site: Source, signature: Source) -> Graph:
    """Later calls from other lines share this trace, so what the arguments need is put down to the signature."""
    if not is_users(signature.file):
        return graph
    nodes = (attrs.evolve(node, source=signature) if node.source == call_site else node for node in graph.nodes)
    return attrs.evolve(graph, nodes=tuple(nodes))


def _check_static(leaf: Any, subject: str) -> None:
    """Refuses a result that hides tracers where they cannot be replaced."""
    todo, seen = [leaf], set[int]()
    while todo and len(seen) < 10_000:
        item = todo.pop()
        if isinstance(item, Tracer):
            advice = "Return tensors in tuples, lists, dicts or dataclasses, or register the class as a pytree."
            raise refuse(f"{subject} is a {type(leaf).__name__} with traced tensors inside, and no pytree.", advice)
        if id(item) not in seen and not isinstance(item, type | torch.Tensor):
            seen.add(id(item))
            inside = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple | set) else ()
            todo += [*inside, *getattr(item, "__dict__", {}).values()]
