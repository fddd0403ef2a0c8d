"""The generated code of every rank in this process, ready to run."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import is_anomaly_enabled

from shardlang import compat
from shardlang.codegen.call_binding import CallBinding, Hook
from shardlang.codegen.python import generate
from shardlang.communication.backend import Backend
from shardlang.communication.remat import anchored
from shardlang.graph.flow import draws
from shardlang.graph.nodes import Graph
from shardlang.graph.source_map import point_anomalies_at_user, point_error_at_user
from shardlang.language.sizes import Values
from shardlang.planning.stages import as_run_by
from shardlang.runtime.monitor import Monitor
from shardlang.runtime.random import RandomState
from shardlang.runtime.replicas import ReplicaCheck

_Run = Callable[[Any, Sequence[Sequence[torch.Tensor]]], list[Any]]
_Bind = Callable[[Sequence[Values], Hook | None], _Run]
_COMPILED_NOTE = "To see the line behind this, call under torch.autograd.detect_anomaly(), which runs it uncompiled."


class Program:
    """A traced call, as code for each rank in this process."""

    def __init__(
        self, backend: Backend, graphs: Sequence[Graph], name: str, labels: Sequence[str], builtin: bool
    ) -> None:
        """`graphs` has one entry for each local rank. They differ only where `V` pieces are ragged.

        `labels` names the first graph's inputs. A `builtin` program is an op outside the user's functions.
        """
        self.random = any(map(draws, set(graphs)))
        graphs = as_run_by(graphs, backend.coords)
        monitor = Monitor(backend, graphs[0], name, labels, builtin)
        self._monitor = monitor if monitor.communicates else None
        self._values: Sequence[Values] = [()] * len(graphs)
        self._check_replicas = ReplicaCheck(backend, graphs, labels) if backend.lock_step else None
        self._compiles = graphs[0].tuning.compile and backend.kind != "abstract"
        self._uncompiled = functools.cache(functools.partial(_eager, backend, graphs, name, builtin))
        # A constant made under inference_mode could not be saved for a later call's backward, and a selective
        # checkpoint would take its ops for those of the step.
        with compat.plain_eager():
            self._bind = _compiled(backend, graphs, name) if self._compiles else self._uncompiled()

    def at(self, values: Sequence[Values]) -> Program:
        """The program for one set of sizes. `values` has those of each local rank's symbols."""
        sized = copy.copy(self)
        vars(sized).pop("_run", None)
        sized._values, sized._monitor = values, self._monitor and self._monitor.at(values[0])
        return sized

    @property
    def _hook(self) -> Hook | None:
        return self._monitor.hook if self._monitor else None

    @functools.cached_property
    def _run(self) -> _Run:
        return self._bind(self._values, self._hook)

    def run(self, inputs: Sequence[Sequence[torch.Tensor]], random: RandomState, checks: bool = True) -> list[Any]:
        """Each local rank's outputs, given each one's inputs. `checks` is False on a mesh with `check_ranks=False`."""
        if self._check_replicas and checks:
            self._check_replicas(inputs)
        monitor = self._monitor
        has_notes = monitor and monitor.begin(inputs[0], checks)
        streams = random.next_call() if self.random else None
        run = self._run_for_anomalies if is_anomaly_enabled() else self._run
        try:
            # The trace has autocast's casts in it already.
            if compat.any_autocast():
                with compat.without_autocast():
                    outputs = run(streams, inputs)
            else:
                outputs = run(streams, inputs)
        except Exception as error:
            if not point_error_at_user(error) and self._compiles:
                vars(error).setdefault("__notes__", []).append(_COMPILED_NOTE)
            raise error
        if monitor and has_notes:
            monitor.attach(outputs)
        return anchored(outputs) if compat.saved_tensors_are_hooked() else outputs

    def _run_for_anomalies(self, streams: Any, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        """Runs op by op, since a compiled program is one autograd node, and has each node recall the user's line."""
        with compat.plain_eager():
            run = self._uncompiled()(self._values, self._hook) if self._compiles else self._run
        start = compat.autograd_clock()
        outputs = run(streams, inputs)
        point_anomalies_at_user([output for own in outputs for output in own], start)
        return outputs


def _eager(backend: Backend, graphs: Sequence[Graph], name: str, builtin: bool) -> _Bind:
    codes = [generate(graph, backend, coords, name, hooked=True) for graph, coords in zip(graphs, backend.coords)]
    # One of shardlang's own ops is traced at the first line that calls it, and serves all others.
    codes = [attrs.evolve(code, lines=()) if builtin else code for code in codes]
    if backend.kind == "abstract":
        return lambda values, hook: lambda streams, inputs: backend.run([], inputs)
    constants = [code.constants() for code in codes]

    def bind(values: Sequence[Values], hook: Hook | None) -> _Run:
        functions = [
            code.function(backend, code.bound(CallBinding(own, None if index else hook), fixed))
            for index, (code, own, fixed) in enumerate(zip(codes, values, constants))
        ]
        if backend.kind == "distributed":
            (function,) = functions
            return lambda streams, inputs: [function(streams, *inputs[0])]
        return lambda streams, inputs: backend.run(functions, [(streams, *tensors) for tensors in inputs])

    return bind


def _compiled(backend: Backend, graphs: Sequence[Graph], name: str) -> _Bind:
    # Importing the compiler takes seconds.
    from shardlang.codegen.torch_compile import CompiledRanks

    return CompiledRanks(backend, graphs, name).at
