"""The generated code of every rank in this process, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.codegen.python import generate
from shardlang.communication.backend import Backend
from shardlang.communication.remat import anchored
from shardlang.graph.flow import draws
from shardlang.graph.nodes import Graph
from shardlang.runtime.random import RandomState


class Program:
    def __init__(self, backend: Backend, graphs: Sequence[Graph], name: str) -> None:
        """`graphs` has one entry for each local rank. They differ only where `V` pieces are ragged."""
        self.random = any(map(draws, set(graphs)))
        # A constant made under inference_mode could not be saved for a later call's backward, and a selective
        # checkpoint would take its ops for those of the step.
        with compat.plain_eager():
            compiles = graphs[0].tuning.compile and backend.kind != "abstract"
            self._run = (_compiled if compiles else _eager)(backend, graphs, name)

    def run(self, inputs: Sequence[Sequence[torch.Tensor]], random: RandomState) -> list[Any]:
        """Each local rank's outputs, given each one's inputs."""
        streams = random.next_call() if self.random else None
        # The trace has autocast's casts in it already.
        if compat.any_autocast():
            with compat.without_autocast():
                outputs = self._run(streams, inputs)
        else:
            outputs = self._run(streams, inputs)
        return anchored(outputs) if compat.saved_tensors_are_hooked() else outputs


def _eager(backend: Backend, graphs: Sequence[Graph], name: str) -> Callable[..., list[Any]]:
    codes = [generate(graph, backend, coords, name) for graph, coords in zip(graphs, backend.coords)]
    functions = [code.function(backend, code.constants() if backend.kind != "abstract" else {}) for code in codes]
    if backend.kind == "distributed":
        (function,) = functions
        return lambda streams, inputs: [function(streams, *inputs[0])]
    return lambda streams, inputs: backend.run(functions, [(streams, *tensors) for tensors in inputs])


def _compiled(backend: Backend, graphs: Sequence[Graph], name: str) -> Callable[..., list[Any]]:
    # Importing the compiler takes seconds.
    from shardlang.codegen.torch_compile import CompiledRanks

    return CompiledRanks(backend, graphs, name)
