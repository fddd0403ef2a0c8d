"""Estimates how long a plan's collectives take on a given network."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from shardlang.display.units import aligned, duration
from shardlang.errors import refuse
from shardlang.graph.collective import Collective
from shardlang.language.mesh_shape import MeshShape

PerAxis = float | Mapping[str, float]

_UNITS = {
    "bandwidth": "a positive number of bytes a second, such as 50e9",
    "latency": "a number of seconds that is not negative, such as 5e-6",
}


class Estimate(float):
    """Seconds of communication. It is a `float`, which also has its parts: `forward`, `backward` and `by_axis`."""

    _parts: Mapping[str, Sequence[float]]

    def __new__(cls, parts: Mapping[str, Sequence[float]]) -> Estimate:
        estimate = super().__new__(cls, sum(map(sum, parts.values())))
        estimate._parts = parts
        return estimate

    def __getnewargs__(self) -> Any:
        return (self._parts,)

    @property
    def forward(self) -> float:
        """The seconds of the forward pass."""
        return math.fsum(forward for forward, _ in self._parts.values())

    @property
    def backward(self) -> float:
        """The seconds of the backward pass."""
        return math.fsum(backward for _, backward in self._parts.values())

    @property
    def by_axis(self) -> dict[str, float]:
        """The seconds on each axis. Collectives over several axes at once stand under a name such as "dp,tp"."""
        return {axes: sum(phases) for axes, phases in self._parts.items()}

    def __repr__(self) -> str:
        rows = [(axes, *map(duration, (*phases, sum(phases)))) for axes, phases in self._parts.items()]
        table = aligned([("axis", "forward", "backward", "total"), *rows], right=(1, 2, 3)) if rows else []
        title = f"{duration(self)} of communication, on rings, with no overlap and no compute"
        return "\n".join([title, *("  " + line for line in table)])


def estimate(mesh: MeshShape, records: Sequence[Collective], bandwidth: PerAxis, latency: PerAxis) -> Estimate:
    used = mesh.real([axis for record in records for axis in record.axes])
    rates, delays = _per_axis("bandwidth", bandwidth, mesh, used), _per_axis("latency", latency, mesh, used)
    parts = {axis: [0.0, 0.0] for axis in mesh.axes}
    for record in records:
        # A ring moves at the pace of its slowest link.
        rate, delay = min(rates[axis] for axis in record.axes), max(delays[axis] for axis in record.axes)
        seconds = record.bytes / rate + _hops(record.kind, mesh.size(*record.axes)) * delay
        parts.setdefault(",".join(record.axes), [0.0, 0.0])[record.phase == "backward"] += seconds
    return Estimate(parts)


def _hops(kind: str, ranks: int) -> int:
    return 1 if kind in ("ppermute", "send") else (ranks - 1) * (2 if kind == "all_reduce" else 1)


def _per_axis(name: str, given: PerAxis, mesh: MeshShape, used: Sequence[str]) -> dict[str, float]:
    """Validates a bandwidth or latency, and returns its value for each axis in `used`. Unknown axes are ignored."""
    for figure in given.values() if isinstance(given, Mapping) else [given]:
        is_number = isinstance(figure, numbers.Real) and not isinstance(figure, bool)
        if not is_number or not (figure > 0 if name == "bandwidth" else 0 <= figure < math.inf):
            raise refuse(
                f"{name} must be {_UNITS[name]}, but is {figure!r}.", "Give one, or a dict of one for each axis."
            )
    if not isinstance(given, Mapping):
        return dict.fromkeys(used, float(given))
    figures = {axis: float(figure) for key, figure in given.items() if (axis := mesh.find(str(key).strip()))}
    if missing := [axis for axis in used if axis not in figures]:
        what = f"This plan communicates over {missing[0]!r}, but {name} has figures only for {list(given)}."
        raise refuse(what, f"Add {missing[0]!r}, or give one number for all axes.")
    return figures
