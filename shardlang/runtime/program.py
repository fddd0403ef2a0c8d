"""The generated code of every rank in this process, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.codegen.python import Hook, generate
from shardlang.communication.backend import Backend
from shardlang.communication.remat import anchored
from shardlang.graph.flow import draws
from shardlang.graph.nodes import Graph
from shardlang.runtime.monitor import Monitor
from shardlang.runtime.random import RandomState
from shardlang.runtime.replicas import ReplicaCheck


class Program:
    """A traced call, as code for each rank in this process."""

    def __init__(
        self, backend: Backend, graphs: Sequence[Graph], name: str, labels: Sequence[str], builtin: bool
    ) -> None:
        """`graphs` has one entry for each local rank. They differ only where `V` pieces are ragged.

        `labels` names the first graph's inputs. A `builtin` program is an op outside the user's functions.
        """
        self.random = any(map(draws, set(graphs)))
        monitor = Monitor(backend, graphs[0], name, labels, builtin)
        self._monitor = monitor if monitor.communicates else None
        self._check_replicas = ReplicaCheck(backend, graphs, labels) if backend.lock_step else None
        # A constant made under inference_mode could not be saved for a later call's backward, and a selective
        # checkpoint would take its ops for those of the step.
        with compat.plain_eager():
            compiles = graphs[0].tuning.compile and backend.kind != "abstract"
            self._run = (_compiled if compiles else _eager)(backend, graphs, name, monitor.hook)

    def run(self, inputs: Sequence[Sequence[torch.Tensor]], random: RandomState, checks: bool = True) -> list[Any]:
        """Each local rank's outputs, given each one's inputs. `checks` is False on a mesh with `check_ranks=False`."""
        if self._check_replicas and checks:
            self._check_replicas(inputs)
        monitor = self._monitor
        has_notes = monitor and monitor.begin(inputs[0], checks)
        streams = random.next_call() if self.random else None
        # The trace has autocast's casts in it already.
        if compat.any_autocast():
            with compat.without_autocast():
                outputs = self._run(streams, inputs)
        else:
            outputs = self._run(streams, inputs)
        if monitor and has_notes:
            monitor.attach(outputs)
        return anchored(outputs) if compat.saved_tensors_are_hooked() else outputs


def _eager(backend: Backend, graphs: Sequence[Graph], name: str, hook: Hook) -> Callable[..., list[Any]]:
    codes = [generate(graph, backend, coords, name, hook=hook) for graph, coords in zip(graphs, backend.coords)]
    functions = [code.function(backend, code.constants() if backend.kind != "abstract" else {}) for code in codes]
    if backend.kind == "distributed":
        (function,) = functions
        return lambda streams, inputs: [function(streams, *inputs[0])]
    return lambda streams, inputs: backend.run(functions, [(streams, *tensors) for tensors in inputs])


def _compiled(backend: Backend, graphs: Sequence[Graph], name: str, hook: Hook) -> Callable[..., list[Any]]:
    # Importing the compiler takes seconds.
    from shardlang.codegen.torch_compile import CompiledRanks

    return CompiledRanks(backend, graphs, name, hook)
