"""`Simulation`: the time and the memory of a step."""

from __future__ import annotations

import attrs

from shardlang.display.report import Breakdown, Report, report_html, report_text
from shardlang.display.timeline import Timeline
from shardlang.display.units import byte_size, counted, duration
from shardlang.planning.peak_memory import Memory
from shardlang.simulation.cluster import Cluster


@attrs.frozen
class Time:
    """The seconds of one rank's step, by what its device does in them."""

    compute: float = 0.0
    """Forward, recomputation and backward, with the copies around collectives and any wait for the host."""
    communication: float = 0.0
    """Waiting for collectives. What computation hides is not counted."""
    bubble: float = 0.0
    """Waiting for other stages of a pipeline."""
    optimizer: float = 0.0

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble + self.optimizer


@attrs.frozen(repr=False)
class Simulation:
    """What `plan.simulate` returns. Print it, or let a notebook draw it."""

    cluster: Cluster
    time: Time
    memory: Memory
    """What is live on a rank at the moment when the most is."""
    timeline: Timeline
    notes: tuple[str, ...] = ()
    """What the simulation could not know about this plan."""

    @property
    def seconds(self) -> float:
        """The time of a step."""
        return self.time.total

    @property
    def peak_bytes(self) -> int:
        """The most bytes of live tensors on a rank, as `torch.cuda.max_memory_allocated` counts them."""
        return self.memory.total

    @property
    def reserved_bytes(self) -> int:
        """`peak_bytes`, and the cluster's `reserve` on top, for what the allocator holds and cannot use."""
        return round(self.peak_bytes * (1 + self.cluster.reserve))

    @property
    def fits(self) -> bool:
        """Whether `reserved_bytes` fit in a GPU's memory."""
        return self.reserved_bytes <= self.cluster.memory

    @property
    def _report(self) -> Report:
        cluster, time = self.cluster, attrs.asdict(self.time)
        time = {"exposed communication" if name == "communication" else name: n for name, n in time.items()}
        over = "fits" if self.fits else f"does not fit, by {byte_size(self.reserved_bytes - cluster.memory)}"
        return Report(
            f"A step on {counted(cluster.nodes, 'node')} of {cluster.gpus_per_node} x {cluster.gpu}",
            (Breakdown("step time", time, duration), Breakdown("peak memory", attrs.asdict(self.memory), byte_size)),
            f"It reserves about {byte_size(self.reserved_bytes)} of {byte_size(cluster.memory)}, so it {over}.",
            self.fits,
            self.notes,
            self.timeline,
        )

    def __repr__(self) -> str:
        return report_text(self._report)

    def _repr_html_(self) -> str:
        return report_html(self._report)
