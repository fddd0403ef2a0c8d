"""Hands the program of the ranks in this process to `torch.compile`, as one graph."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.codegen.call_binding import CallBinding, Hook
from shardlang.codegen.opaque_calls import OpaqueCalls
from shardlang.codegen.python import Code, generate
from shardlang.communication.backend import Backend
from shardlang.communication.regather import check_unchanged, version_of
from shardlang.graph.nodes import Graph

MOST_STRIDES = 4
"""For how many sets of its inputs' strides a program is compiled. Inputs with further strides are made contiguous."""

_programs: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()


class CompiledRanks:
    """Dynamo sees one call. AOTAutograd traces through it, so nothing in it can break the graph."""

    def __init__(self, backend: Backend, graphs: Sequence[Graph], name: str, hook: Hook) -> None:
        self.opaque_calls = calls = OpaqueCalls()
        codes = [generate(graph, backend, coords, name, calls, True) for graph, coords in zip(graphs, backend.coords)]
        constants = [code.constants() for code in codes]
        self.constants = [tensor for own in constants for tensor in own.values()]
        made = [code.bound(CallBinding((), hook if i == 0 else None), {}) for i, code in enumerate(codes)]
        codes = [attrs.evolve(code, names={**code.names, **own}) for code, own in zip(codes, made)]
        self.no_streams = calls.handle(None)
        self.program = _programs[calls.number] = _flat_function(backend, calls, graphs, codes, constants)
        self.by_strides: dict[Any, Callable[..., Any]] = {}
        self.stops = list(itertools.accumulate(len(graph.outputs) for graph in graphs))

    def __call__(self, streams: Any, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        tensors = list(itertools.chain(*inputs))
        strides = tuple([tensor.stride() for tensor in tensors])
        if strides not in self.by_strides and len(self.by_strides) >= MOST_STRIDES:
            tensors = [_contiguous(tensor) for tensor in tensors]
            strides = tuple([tensor.stride() for tensor in tensors])
        if strides not in self.by_strides:
            self.by_strides[strides] = self._compile()
        handle = self.no_streams if streams is None else self.opaque_calls.handle(streams)
        start = compat.autograd_clock()
        outputs = self.by_strides[strides](handle, *tensors, *self.constants)
        if (node := _compiled_node(outputs, start)) is not None:
            # Backward makes opaque calls and draws again, perhaps after the cache has forgotten this program.
            node.metadata["shardlang"] = self.opaque_calls, streams
            _check_saved_views(node, [*tensors, *self.constants, *outputs])
        return [outputs[start:stop] for start, stop in zip([0, *self.stops], self.stops)]

    def _compile(self) -> Callable[..., Any]:
        # Dynamo keeps its cache, and counts recompiles, by code object. So each compilation gets one of its own.
        # It must name a source file, or PyTorch 2.11 wraps it in a function that all compilations share.
        scope: dict[str, Any] = {"run": _run, "number": self.opaque_calls.number}
        exec(compile("def shard_fn(*tensors): return run(number, *tensors)", __file__, "exec"), scope)
        weakref.finalize(self, compat.forget_compiled, scope["shard_fn"])
        return torch.compile(scope["shard_fn"], fullgraph=True, dynamic=False)


@torch.compiler.allow_in_graph
def _run(number: int, *tensors: torch.Tensor) -> Any:
    """The compiler never lets go of a function that it has seen, so it is given only a program's number."""
    return _programs[number](*tensors)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `contiguous()`, this also settles the strides of dimensions of size 1, which Dynamo compares too."""
    usual = torch.empty(tensor.shape, device="meta").stride()
    return tensor if tensor.stride() == usual else tensor.clone(memory_format=torch.contiguous_format)


def _compiled_node(outputs: Sequence[torch.Tensor], start: int) -> Any:
    """The autograd node of the compiled call that began at `start`, if any. An output may be a view, or an input."""
    for output in outputs:
        node = output.grad_fn
        while node is not None and node.next_functions and compat.node_number(node) >= start:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return node
            node = node.next_functions[0][0]
    return None


def _check_saved_views(node: Any, tensors: Sequence[torch.Tensor]) -> None:
    """Has backward raise, as eager PyTorch does, if it needs one of `tensors` that has since been written into.

    Inductor saves views that have version counters of their own, so autograd would not notice such a write.
    """
    if compat.saved_tensors_are_hooked():
        # The hooks own the saved tensors, and eager PyTorch does not check those either.
        return
    owners = collections.defaultdict(list)
    for tensor in tensors:
        owners[tensor.untyped_storage()].append(tensor)
    for slot, saved in zip(compat.saved_tensor_slots(node), node.saved_tensors):
        aliases = owners.get(saved.untyped_storage())
        if aliases and not any(saved is alias for alias in aliases):
            slot.register_hooks(functools.partial(_pack, aliases), _unpack)


def _pack(aliases: Sequence[torch.Tensor], saved: torch.Tensor) -> Any:
    return saved.detach(), [(alias.detach(), version_of(alias)) for alias in aliases]


def _unpack(packed: Any) -> torch.Tensor:
    saved, versions = packed
    for alias, version in versions:
        check_unchanged(alias, version)
    return saved


def _flat_function(
    backend: Backend,
    opaque_calls: OpaqueCalls,
    graphs: Sequence[Graph],
    codes: Sequence[Code],
    constants: Sequence[Mapping[str, torch.Tensor]],
) -> Callable[..., Any]:
    def program(rng: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rest, opaque_calls.token = iter(tensors), rng
        inputs = [(rng, *itertools.islice(rest, len(graph.inputs))) for graph in graphs]
        functions = [code.function(backend, real, dict(zip(real, rest))) for code, real in zip(codes, constants)]
        with compat.tracing_saved_tensors_hooks():
            return tuple(out for outputs in backend.run(functions, inputs) for out in outputs)

    return program
