"""`Choice` and `Choices`, which `search` returns."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from shardlang.api.plan import Plan
from shardlang.display.choices import Table, code_html, table_html, table_text
from shardlang.display.units import byte_size, duration
from shardlang.errors import public, refuse
from shardlang.planner.code import program
from shardlang.planner.strategies import Pipeline, Strategy
from shardlang.planner.workload import Workload
from shardlang.simulation.results import Simulation

_HEADER = ("", "step", "peak memory", "mesh", "fsdp", "remat", "microbatches", "also", "limited by")
_SHOWN = 10


class Choice:
    """One way to train a module on a cluster. It prints as code, which expects the module in `model`."""

    def __init__(
        self,
        workload: Workload,
        strategy: Strategy,
        pipeline: Pipeline | None,
        optimizer: str,
        found: Simulation,
        limit: str,
    ) -> None:
        self._workload, self._strategy, self._pipeline, self._optimizer = workload, strategy, pipeline, optimizer
        self.mesh, self.microbatches = strategy.mesh, strategy.microbatches
        self.schedule = pipeline.schedule if pipeline else "1f1b"
        """The argument of `sl.accumulate`."""
        self.sums_once = strategy.sums_once
        """Whether the step uses `sl.accumulate`. Otherwise it is a plain loop, in which gradients stay sharded."""
        self.seconds, self.peak_bytes, self.reserved_bytes = found.seconds, found.peak_bytes, found.reserved_bytes
        self.time, self.memory = found.time, found.memory
        self.limit = limit
        """The largest part of the step that one device would not have, or "compute" if all of those are small."""

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The keywords for `sl.parallelize`."""
        return self._workload.options(self._workload.module, self._strategy, self._pipeline)

    @public
    def plan(self) -> Plan:
        """The `Plan` of the whole step, with every layer and microbatch."""
        model = self._workload.parallel(self._workload.module, self._strategy, self._pipeline)
        return self._workload.plan(model, self._strategy, self.microbatches, self.schedule)

    @public
    def code(self, mesh: str = "distributed") -> str:
        """Code that parallelises `model` and defines `train_step(batch)`, on a "distributed" or "simulated" mesh."""
        if mesh not in ("distributed", "simulated"):
            raise refuse(f'mesh must be "distributed" or "simulated", but is {mesh!r}.')
        figures = f"{duration(self.seconds)} a step and {byte_size(self.peak_bytes)} at the peak, by simulation."
        code = program(self._workload, self._strategy, self._pipeline, self.options, self._optimizer, mesh)
        return f"# {figures} Limited by {self.limit}.\n{code}"

    @property
    def _row(self) -> tuple[str, ...]:
        strategy, pipeline = self._strategy, self._pipeline
        also = {
            f"{pipeline.schedule} on {len(pipeline.starts) + 1} stages" if pipeline else "": pipeline,
            "sequence parallel": strategy.sequence_parallel,
            f"{strategy.overlap_chunks} chunks": strategy.overlap_chunks > 1,
            "no regather": not strategy.regather_weights,
            "plain loop": not strategy.sums_once,
        }
        return (
            duration(self.seconds),
            byte_size(self.peak_bytes),
            " ".join(f"{axis}={size}" for axis, size in self.mesh.items()),
            ",".join(strategy.fsdp) or "-",
            strategy.remat or "-",
            str(self.microbatches),
            ", ".join(text for text, applies in also.items() if applies) or "-",
            self.limit,
        )

    def __repr__(self) -> str:
        return self.code()

    def _repr_html_(self) -> str:
        return code_html(self.code())


class Choices(list[Choice]):
    """The choices that fit, fastest first. It prints as a table of the first ten."""

    def __init__(self, choices: Iterable[Choice], title: str, notes: Sequence[str]) -> None:
        super().__init__(choices)
        self._title, self.notes = title, tuple(notes)

    def _table(self, count: int = _SHOWN) -> Table:
        rows = [(str(index), *choice._row) for index, choice in enumerate(self[:count])]
        return Table(self._title, _HEADER, rows, (0, 1, 2, 6), self.notes)

    def __repr__(self) -> str:
        return table_text(self._table())

    def _repr_html_(self) -> str:
        return table_html(self._table())

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(repr(self))
