"""The generated code of every rank in this process, ready to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.graph.nodes import Graph, Op
from shardlang.runtime.backend import Backend
from shardlang.runtime.checkpoints import anchored
from shardlang.runtime.codegen import generate
from shardlang.runtime.random import RandomState


class Program:
    def __init__(self, backend: Backend, graphs: Sequence[Graph], name: str) -> None:
        """`graphs` has one entry for each local rank. They differ only where `V` pieces are ragged."""
        self.backend = backend
        # A constant made under inference_mode could not be saved for a later call's backward.
        with torch.inference_mode(False), compat.without_autocast():
            codes = [generate(graph, backend, coords, name) for graph, coords in zip(graphs, backend.coords)]
            constants = [code.constants() if backend.kind != "abstract" else {} for code in codes]
        self.functions = [code.function(backend, tensors) for code, tensors in zip(codes, constants)]
        self.random = any(isinstance(node, Op) and node.random for graph in set(graphs) for node in graph.nodes)

    def run(self, inputs: Sequence[Sequence[torch.Tensor]], random: RandomState) -> list[Any]:
        """Each local rank's outputs, given each one's inputs."""
        streams = random.next_call() if self.random else None
        # The trace has autocast's casts in it already.
        with compat.without_autocast():
            outputs = self.backend.run(self.functions, [(streams, *tensors) for tensors in inputs])
        return anchored(outputs) if compat.saved_tensors_are_hooked() else outputs
