"""Hands the program of the ranks in this process to `torch.compile`, as one graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.codegen.opaque_calls import OpaqueCalls, rng_handle
from shardlang.codegen.python import Code, generate
from shardlang.communication.backend import Backend
from shardlang.graph.nodes import Graph


class CompiledRanks:
    """Dynamo sees one call. AOTAutograd traces through it, so nothing in it can break the graph."""

    def __init__(self, backend: Backend, graphs: Sequence[Graph], name: str) -> None:
        opaque_calls = OpaqueCalls()
        codes = [generate(graph, backend, coords, name, opaque_calls) for graph, coords in zip(graphs, backend.coords)]
        constants = [code.constants() for code in codes]
        self.constants = [tensor for own in constants for tensor in own.values()]
        self.no_streams = rng_handle(None)
        self.function = _compiled(_flat_function(backend, opaque_calls, graphs, codes, constants))
        self.stops = list(itertools.accumulate(len(graph.outputs) for graph in graphs))

    def __call__(self, streams: Any, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        rng = self.no_streams if streams is None else rng_handle(streams)
        outputs = self.function(rng, *itertools.chain(*inputs), *self.constants)
        for output in outputs if streams is not None else ():
            if output.grad_fn is not None:
                # Backward draws again, and a saved-tensor hook may have kept only a copy of the ticket.
                output.grad_fn.metadata["random streams"] = streams
        return [outputs[start:stop] for start, stop in zip([0, *self.stops], self.stops)]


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


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamo keeps its cache, and counts recompiles, by code object. So each program gets one of its own.
    scope = {"program": torch.compiler.allow_in_graph(function)}
    exec("def shard_fn(*tensors): return program(*tensors)", scope)
    return torch.compile(scope["shard_fn"], fullgraph=True, dynamic=False)
