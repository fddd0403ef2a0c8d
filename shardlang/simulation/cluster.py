"""`Cluster`: the devices and links on which a plan is simulated."""

from __future__ import annotations

import math
import numbers
import re
import time
from collections.abc import Callable
from typing import Any

import attrs
import torch

from shardlang.errors import nearest_names, public, refuse
from shardlang.simulation.calibration import measured_figures

_GIB = 2**30
_DATA_SHEET = ("memory", "flops", "float32_flops", "memory_bandwidth", "node_bandwidth", "network_bandwidth")
_GPUS = {
    "A100": (80 * _GIB, 312e12, 19.5e12, 2.039e12, 300e9, 25e9),
    "A100-40GB": (40 * _GIB, 312e12, 19.5e12, 1.555e12, 300e9, 25e9),
    "H100": (80 * _GIB, 989e12, 67e12, 3.35e12, 450e9, 50e9),
    "H800": (80 * _GIB, 989e12, 67e12, 3.35e12, 200e9, 50e9),
    "H200": (140 * _GIB, 989e12, 67e12, 4.8e12, 450e9, 50e9),
    "B200": (179 * _GIB, 2250e12, 75e12, 8e12, 900e9, 50e9),
}
"""The SXM models, with one network card for each GPU, as in NVIDIA's DGX systems."""
_AMPERE = {"matmul_efficiency": 0.75, "attention_efficiency": 0.55}
"""FlashAttention-2 was written for the A100, which also keeps its clock under load."""
_OTHER_NAMES = {"A100-80GB": "A100", "H100-80GB": "H100", "H100-80GB-HBM3": "H100"}
_REQUIRED = ("memory", "flops", "memory_bandwidth")


def _figure(meaning: str, allowed: Callable[[Any], bool], default: Any = attrs.NOTHING) -> Any:
    def check(_: Any, field: attrs.Attribute[Any], value: Any) -> None:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not ((is_number and allowed(value)) or (value is None and default is None)):
            raise refuse(f"{field.name} must be {meaning}, but is {value!r}.")

    return attrs.field(default=default, validator=check)


def _count() -> Any:
    return _figure("a positive whole number", lambda n: n > 0 and isinstance(n, numbers.Integral))


def _rate(unit: str, default: Any = attrs.NOTHING) -> Any:
    return _figure(f"a positive number of {unit}", lambda n: n > 0, default)


def _seconds(default: float) -> Any:
    return _figure("a number of seconds that is not negative, such as 5e-6", lambda n: 0 <= n < math.inf, default)


def _share(default: float) -> Any:
    return _figure("a share above 0 and at most 1, such as 0.7", lambda n: 0 < n <= 1, default)


def _switch(_: Any, field: attrs.Attribute[bool], value: Any) -> None:
    if not isinstance(value, bool):
        raise refuse(f"{field.name} must be True or False, but is {value!r}.")


@attrs.frozen(init=False, kw_only=True)
class Cluster:
    """Nodes of equal GPUs, for `plan.simulate`. A mesh's ranks fill the nodes in order, so its last axes share a node.

    Args:
        gpu: "A100", "A100-40GB", "H100", "H800", "H200" or "B200". Any other name needs the keywords `memory`, `flops`
            and `memory_bandwidth`, and the bandwidth of each link that a plan uses.
        nodes: How many machines there are.
        gpus_per_node: How many GPUs each has.
        figures: Values for any of the other attributes, in bytes, seconds and operations.
    """

    gpu: str
    nodes: int = _count()
    gpus_per_node: int = _count()
    memory: float = _rate("bytes, such as 80 * 2**30")
    flops: float = _rate("operations a second, such as 989e12")
    """The peak of dense 16-bit matrix products."""
    float32_flops: float = _rate("operations a second, such as 67e12")
    memory_bandwidth: float = _rate("bytes a second, such as 3.35e12")
    node_bandwidth: float | None = _rate("bytes a second, such as 450e9", None)
    """What one GPU can send to others in its node."""
    network_bandwidth: float | None = _rate("bytes a second, such as 50e9", None)
    """What one GPU can send to other nodes, while all of them do."""
    latency: float = _seconds(10e-6)
    """Of any collective, before its hops."""
    node_latency: float = _seconds(1e-6)
    """Of one hop within a node."""
    network_latency: float = _seconds(5e-6)
    launch: float = _seconds(8e-6)
    """The host's time for one op."""
    asynchronous: bool = attrs.field(default=True, validator=_switch)
    """Whether the host launches further ops while the device computes. A CPU does not."""
    matmul_efficiency: float = _share(0.65)
    attention_efficiency: float = _share(0.35)
    memory_efficiency: float = _share(0.8)
    link_efficiency: float = _share(0.8)
    reserve: float = _figure("a share that is not negative, such as 0.2", lambda n: 0 <= n < math.inf, 0.2)
    """What the allocator reserves beyond the live tensors, as a share of those."""

    def __init__(self, gpu: str, nodes: int = 1, gpus_per_node: int = 8, **figures: Any) -> None:
        if not isinstance(gpu, str):
            raise refuse(f"A cluster starts with the name of a GPU, but got {gpu!r}.", 'Write sl.Cluster("H100").')
        if unknown := [name for name in figures if name not in attrs.fields_dict(Cluster)]:
            raise refuse(f"A cluster has no {unknown[0]!r}.", nearest_names(unknown[0], attrs.fields_dict(Cluster)))
        name = _known_name(gpu)
        if name is None and not figures.keys() >= set(_REQUIRED):
            others = f"For any other, give sl.Cluster its {', '.join(_REQUIRED)} and links."
            advice = f"{nearest_names(gpu.strip(), _GPUS)} {others}"
            raise refuse(f"The GPU {gpu!r} is not one of those known by name.", advice)
        known: dict[str, Any] = dict(zip(_DATA_SHEET, _GPUS[name])) if name else {}
        known |= _AMPERE if name and name.startswith("A100") else {}
        if isinstance(flops := figures.get("flops"), numbers.Real):
            known["float32_flops"] = flops * (known["float32_flops"] / known["flops"]) if name else flops
        given = {"gpu": name or gpu.strip(), "nodes": nodes, "gpus_per_node": gpus_per_node, **figures}
        self.__attrs_init__(**{"float32_flops": flops, **known, **given})  # type: ignore[attr-defined]

    @property
    def gpus(self) -> int:
        """How many GPUs all nodes have together."""
        return self.nodes * self.gpus_per_node

    def replace(self, **changes: Any) -> Cluster:
        """A copy with other values for some attributes, such as `nodes=64`."""
        if changes.get("gpu", self.gpu) != self.gpu:
            raise refuse("A copy would keep this GPU's figures.", "Make a new sl.Cluster for another GPU.")
        return Cluster(**attrs.asdict(self) | changes)

    @staticmethod
    @public
    def measure(
        device: str | torch.device | None = None,
        gpus_per_node: int | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> Cluster:
        """Times a few kernels and collectives, for some seconds, and returns the cluster that this job runs on.

        If `torch.distributed` is initialised, every rank must call it, and all get the same result. Otherwise it
        measures one device and no links. The result's `repr` is code, to paste wherever you plan.

        Args:
            device: Defaults to the current GPU, or to the CPU if there is none.
            gpus_per_node: Defaults to the processes that `torchrun` has started on each node, or else to all ranks.
            clock: Returns the time in seconds.
        """
        return Cluster(**measured_figures(device, gpus_per_node, clock))

    def __repr__(self) -> str:
        figures = attrs.asdict(self)
        gpu, size = figures.pop("gpu"), {name: figures.pop(name) for name in ("nodes", "gpus_per_node")}
        least = {} if gpu in _GPUS else {name: figures.pop(name) for name in _REQUIRED}
        least |= {"flops": self.flops} if gpu in _GPUS and self.flops != Cluster(gpu).flops else {}
        usual = Cluster(gpu, **least)
        shown = size | least | {name: n for name, n in figures.items() if n != getattr(usual, name)}
        return f"Cluster({gpu!r}, {', '.join(f'{name}={_literal(n)}' for name, n in shown.items())})"


def _known_name(gpu: str) -> str | None:
    def plain(name: str) -> str:
        return re.sub(r"SXM\d?(?![0-9G])|[\s_-]", "", name.upper()).removeprefix("NVIDIA")

    names = {name: name for name in _GPUS} | _OTHER_NAMES
    return next((name for spelling, name in names.items() if plain(spelling) == plain(gpu)), None)


def _literal(n: Any) -> str:
    if n == math.inf:
        return "float('inf')"
    return f"{n:g}" if isinstance(n, float) and float(f"{n:g}") == n else str(n)
