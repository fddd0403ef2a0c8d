"""Hands the program of the ranks in this process to `torch.compile`, as one graph."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.codegen.call_binding import CallBinding, Hook
from shardlang.codegen.compiled_sizes import CallSizes
from shardlang.codegen.opaque_calls import OpaqueCalls
from shardlang.codegen.python import generate
from shardlang.communication.backend import Backend
from shardlang.communication.regather import check_unchanged, version_of
from shardlang.errors import Source
from shardlang.graph.nodes import Graph
from shardlang.language.sizes import Template, Values, at_sizes, is_symbolic, resolved

MOST_STRIDES = 4
"""For how many sets of its inputs' strides a program is compiled. Inputs with further strides are made contiguous."""
_DYNAMIC = r"L\['(sizes|dynamic)'\]\[\d+\]"
"""The arguments of the compiled function that Dynamo is to treat as symbolic."""

_programs: weakref.WeakValueDictionary[int, CompiledRanks] = weakref.WeakValueDictionary()


class CompiledRanks:
    """Dynamo sees one call. AOTAutograd traces through it, so nothing in it can break the graph."""

    def __init__(self, backend: Backend, graphs: Sequence[Graph], name: str) -> None:
        self.backend, self.graphs, self.name = backend, graphs, name
        self.opaque_calls = calls = OpaqueCalls()
        self.codes = [
            generate(graph, backend, coords, name, calls, True) for graph, coords in zip(graphs, backend.coords)
        ]
        self.constants = [code.constants() for code in self.codes]
        shapes = [[v.layout.local_shape(v.shape, at) for v in g.inputs] for g, at in zip(graphs, backend.coords)]
        self.shapes = [Template(Template(own).map(resolved)) for own in shapes]
        """Each rank's local shapes of its inputs."""
        self.dynamic = [is_symbolic(shape) for own in self.shapes for shape in own.thing]
        self.forms = [
            Template(
                {
                    name: [(v.layout.local_shape(v.shape, at), v.dtype, v.device) for v in values]
                    for name, values in code.opaque.items()
                }
            )
            for code, at in zip(self.codes, backend.coords)
        ]
        self.by_strides: dict[Any, Callable[..., Any]] = {}
        self.stops = list(itertools.accumulate(len(graph.outputs) for graph in graphs))
        self.takes_all_sizes = True
        """False once the compiler has failed on symbolic sizes. Each set of sizes is then compiled by itself."""
        self.traced_at: weakref.ref[CallSizes] | None = None
        """The sizes of the latest call, at which the compiler traces if it has to."""
        _programs[calls.number] = self

    def at(self, values: Sequence[Values], hook: Hook | None) -> Callable[..., list[Any]]:
        """The function that runs the program when each local rank's symbols have `values`."""
        sizes = CallSizes(self.backend, self.codes, self.constants, values, hook)
        run = functools.partial(self._call, sizes, self.opaque_calls.handle(None, sizes))
        if not sizes.integers:
            return run

        @functools.cache
        def at_these_only() -> Callable[..., list[Any]]:
            with compat.plain_eager():
                graphs = list(map(at_sizes, self.graphs, values))
                return CompiledRanks(self.backend, graphs, self.name).at([()] * len(graphs), hook)

        def run_at_any_sizes(streams: Any, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
            if self.takes_all_sizes:
                try:
                    with torch.compiler.config.patch(dynamic_sources=_DYNAMIC):  # type: ignore[attr-defined]
                        return run(streams, inputs)
                except compat.compiler_errors() as error:
                    self.takes_all_sizes = False
                    _warn_of_static_compile(self.name, error)
            return at_these_only()(streams, inputs)

        return run_at_any_sizes

    def _call(self, sizes: CallSizes, handle: Any, streams: Any, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        tensors, dynamic = list(itertools.chain(*inputs)), list[torch.Tensor]()
        if sizes.integers:
            dynamic = [_contiguous(x) for x in itertools.compress(tensors, self.dynamic)] + sizes.tensors
            tensors = [x for x, varies in zip(tensors, self.dynamic) if not varies]
        strides = tuple([tensor.stride() for tensor in tensors])
        if strides not in self.by_strides and len(self.by_strides) >= MOST_STRIDES:
            tensors = [_contiguous(tensor) for tensor in tensors]
            strides = tuple([tensor.stride() for tensor in tensors])
        if strides not in self.by_strides:
            self.by_strides[strides] = self._compile()
        handle = handle if streams is None else self.opaque_calls.handle(streams, sizes)
        tensors += [tensor for own in self.constants for tensor in own.values()]
        self.traced_at, start = weakref.ref(sizes), compat.autograd_clock()
        outputs = self.by_strides[strides](handle, sizes.integers, dynamic, *tensors)
        if (node := _compiled_node(outputs, start)) is not None:
            # Backward makes opaque calls and draws again, perhaps after the cache has forgotten this program.
            node.metadata["shardlang"] = self.opaque_calls, streams, sizes
            _check_saved_views(node, [*tensors, *dynamic, *outputs])
        return [outputs[start:stop] for start, stop in zip([0, *self.stops], self.stops)]

    def _compile(self) -> Callable[..., Any]:
        # Dynamo keeps its cache, and counts recompiles, by code object. So each compilation gets one of its own.
        # It must name a source file, or PyTorch 2.11 wraps it in a function that all compilations share.
        scope: dict[str, Any] = {"run": _run, "number": self.opaque_calls.number}
        source = "def shard_fn(rng, sizes, dynamic, *tensors): return run(number, rng, *sizes, *dynamic, *tensors)"
        exec(compile(source, __file__, "exec"), scope)
        weakref.finalize(self, compat.forget_compiled, scope["shard_fn"])
        return torch.compile(scope["shard_fn"], fullgraph=True, dynamic=False)

    def traced(self, rng: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
        """What the compiler traces. It gets the symbols, the tensors that vary in size, and then the others."""
        sizes, calls, rest = self.traced_at and self.traced_at(), self.opaque_calls, iter(arguments)
        assert sizes
        calls.token, calls.values = rng, [tuple(itertools.islice(rest, len(b.values))) for b in sizes.bindings]
        steps, calls.origins = sizes.steps
        dynamic = iter(list(itertools.islice(rest, sum(self.dynamic) + len(sizes.tensors))))
        flat = iter([next(dynamic if varies else rest) for varies in self.dynamic])
        inputs = [(rng, *itertools.islice(flat, len(graph.inputs))) for graph in self.graphs]
        functions = []
        for rank, (code, values) in enumerate(zip(self.codes, calls.values)):
            for tensor, shape in zip(inputs[rank][1:], self.shapes[rank].at(values)) if values else ():
                for have, want in zip(tensor.shape, shape):
                    compat.assume(have == want)
            names = {
                name: next(dynamic) if isinstance(made, torch.Tensor) else code.makers[name](CallBinding(values))
                for name, made in sizes.made[rank].items()
            }
            names |= steps[rank] | dict(zip(self.constants[rank], rest))
            hidden = {
                name: calls.op(
                    operator.methodcaller("function", rank, name), forms, [v.requires_grad for v in code.opaque[name]]
                )
                for name, forms in self.forms[rank].at(values).items()
            }
            functions.append(code.function(self.backend, names, hidden))
        with compat.tracing_saved_tensors_hooks():
            return tuple(out for outputs in self.backend.run(functions, inputs) for out in outputs)


def _warn_of_static_compile(name: str, error: Exception) -> None:
    cause = str(error).strip().splitlines()[0]
    message = (
        f"{name}() will be compiled again for each new size, because torch.compile fails on symbolic sizes: {cause}"
    )
    source = Source.here()
    warnings.warn_explicit(message, UserWarning, source.file, source.line)


@torch.compiler.allow_in_graph
def _run(number: int, *arguments: Any) -> Any:
    """The compiler never lets go of a function that it has seen, so it is given only a program's number."""
    return _programs[number].traced(*arguments)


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
