"""The memory and the time of an optimiser's step."""

from __future__ import annotations

import re
from typing import Any

import attrs

from shardlang.errors import refuse
from shardlang.planning.peak_memory import Memory
from shardlang.simulation.cluster import Cluster


@attrs.frozen
class Optimizer:
    """Each figure counts tensors of the size and dtype of the trained weights."""

    state: int
    traffic: int
    """Read and written in a step."""
    temporaries: int = 0

    def seconds(self, cluster: Cluster, trained: int) -> float:
        """For `trained` bytes of weights."""
        return self.traffic * trained / (cluster.memory_bandwidth * cluster.memory_efficiency)

    def peak(self, passes: Memory, trained: int) -> Memory:
        """The peak of a whole step, given that of its forward and backward `passes`."""
        stepping = Memory(passes.weights, trained, self.temporaries * trained) if self.traffic else passes
        return max(passes, stepping, key=lambda memory: memory.total) + Memory(optimizer=self.state * trained)


_OPTIMIZERS = {
    "adam": Optimizer(state=2, traffic=7),
    "adamw": Optimizer(state=2, traffic=7),
    "foreach adam": Optimizer(state=2, traffic=18, temporaries=1),
    "foreach adamw": Optimizer(state=2, traffic=20, temporaries=1),
    "sgd": Optimizer(state=0, traffic=3),
    "momentum": Optimizer(state=1, traffic=8),
    "none": Optimizer(state=0, traffic=0),
}


def optimizer_named(name: Any) -> Optimizer:
    return _OPTIMIZERS[optimizer_name(name)]


def optimizer_name(name: Any) -> str:
    """The usual spelling of an optimiser's name."""
    plain = re.sub(r"[\s_-]+", " ", str(name).strip().lower()).removeprefix("fused ")
    if not isinstance(name, str | None) or plain not in _OPTIMIZERS:
        shown = repr(name) if isinstance(name, str) else f"the object {getattr(name, '__name__', type(name).__name__)}"
        known = ", ".join(repr(known) for known in _OPTIMIZERS if known != "none")
        raise refuse(f"optimizer must be {known} or None, but is {shown}.", "None leaves out its state and its step.")
    return plain
