"""Lets one compiled program serve all the sizes that its trace admits.

The compiler traces the generated code with a symbolic integer of its own for each of the trace's symbols. Its opaque
calls run real code, which is bound to the sizes of each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang.codegen.call_binding import CallBinding, Hook, Phase, StepMaker
from shardlang.codegen.python import Code
from shardlang.communication.autograd_functions import Runner
from shardlang.communication.backend import Backend
from shardlang.language.sizes import Values


class CallSizes:
    """What the calls of a compiled program at one set of sizes need when they run."""

    def __init__(
        self,
        backend: Backend,
        codes: Sequence[Code],
        constants: Sequence[dict[str, torch.Tensor]],
        values: Sequence[Values],
        hook: Hook | None,
    ) -> None:
        self._backend, self._codes, self._constants = backend, codes, constants
        self.bindings = [CallBinding(own, None if rank else hook) for rank, own in enumerate(values)]
        self.made = [
            {name: make(binding) for name, make in code.makers.items() if not isinstance(make, StepMaker)}
            for code, binding in zip(codes, self.bindings)
        ]
        """For each local rank, the global variables of its code that depend on sizes, apart from steps."""
        self.integers = [n for own in values for n in own]
        self.tensors = [x for own in self.made for x in own.values() if isinstance(x, torch.Tensor)]
        self._runners: dict[Any, Runner] = {}
        self._scopes: dict[int, dict[str, Any]] = {}

    def runner(self, phases: tuple[tuple[int, Phase], ...]) -> Runner:
        """What runs one phase of a step, given the local ranks that take it together and each one's part."""
        if phases not in self._runners:
            self._runners[phases] = self._backend.runner([phase.at(self.bindings[rank]) for rank, phase in phases])
        return self._runners[phases]

    def function(self, rank: int, name: str) -> Callable[..., Any]:
        """One of the generated functions that run a single op."""
        if rank not in self._scopes:
            self._scopes[rank] = self._codes[rank].executed(self._constants[rank] | self.made[rank])
        return self._scopes[rank][name]

    @functools.cached_property
    def steps(self) -> tuple[list[dict[str, Any]], dict[int, tuple[int, Phase]]]:
        """Each rank's steps, for the compiler to trace, and by `id` the rank and the phase behind each buffer."""
        steps: list[dict[str, Any]] = [{} for _ in self._codes]
        origins: dict[int, Any] = {}
        for rank, (code, binding) in enumerate(zip(self._codes, self.bindings)):
            for name, make in code.makers.items():
                if isinstance(make, StepMaker):
                    forward, backward = (phase and phase.at(binding) for phase in (make.forward, make.backward))
                    origins |= {id(forward): (rank, make.forward), id(backward): (rank, make.backward)}
                    steps[rank][name] = self._backend.step(make.function, forward, backward)  # type: ignore[arg-type]
        return steps, origins
