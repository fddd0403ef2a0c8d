"""Lower bounds and rough estimates of a strategy's time and memory, from plans for one device. They need no trace."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import attrs

from shardlang.graph.nodes import Value
from shardlang.language.mesh_shape import MeshShape
from shardlang.planner.extrapolation import short_step, simulate_step
from shardlang.planner.strategies import AXES, DATA_AXES, Strategy
from shardlang.planner.workload import Workload
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.links import collective_seconds
from shardlang.simulation.memory import StepMemory
from shardlang.simulation.optimizers import Optimizer

_UNSPLIT = {(False, None): 0.35, (False, "selective"): 0.35, (False, "full"): 0.5}
_UNSPLIT |= {(True, None): 0.08, (True, "selective"): 0.15, (True, "full"): 0.0}
"""About the share of saved activations that stay whole along tp, by sequence parallelism and `remat`."""
_OVERHEAD = 0.03
"""About what the copies around collectives add to compute, each time that tp or cp doubles."""
_STAGE_LAUNCHES = 12
"""About how many ops a pipeline's rank runs in a step for each weight, of any stage."""
_WEIGHT_COPIES = 8
"""About how often a microbatch reads or writes each weight, in casts, buckets and the sums of gradients."""


@attrs.frozen
class OneDevice:
    """The step of the global batch on one device with any amount of memory."""

    seconds: float
    saved: int
    """The bytes of activations at the end of forward."""
    peak: int
    launches: float


@attrs.frozen
class Estimate:
    least_seconds: float
    least_bytes: float
    seconds: float
    state: float
    """The bytes of the weights and of the optimiser's state."""
    working: float
    """The other bytes at the peak."""


@attrs.frozen
class _Weights:
    """A rank's share of the weights of one mesh."""

    stored: float
    trained: float
    used: float
    """The bytes in `param_dtype`, once they are gathered."""
    pending: float
    """The bytes of their gradients before those are summed."""
    gathering: float
    """Seconds, as is `summing`."""
    summing: float
    repeated: float
    """How often the layers' work is done along `tp`, in the mean."""


class Estimator:
    def __init__(self, workload: Workload, cluster: Cluster, optimizer: Optimizer) -> None:
        self.workload, self.cluster, self.optimizer = workload, cluster, optimizer
        self.one_device = functools.cache(self._one_device)
        self._groups, self._weights = functools.cache(self._groups_of), functools.cache(self._weights_of)
        self._exchanges = functools.cache(self._exchanges_of)
        self._tensors = len(list(workload.module.parameters()))
        self._depth = len(workload.layers.names) / len(workload.layers.kept) if workload.layers.kept else 1.0

    def _one_device(self, remat: str | None) -> OneDevice:
        step = short_step(self.workload, Strategy(remat=remat))
        found, calls = simulate_step(step, 1, self.cluster.replace(launch=0.0), Optimizer(0, 0)), step[0].calls
        memory = StepMemory(calls, accumulates=False)
        memory.forward(calls)
        saved = memory.heap.now.activations
        launches = (3 + bool(remat)) * len(calls[0].kernels.nodes) * self._depth
        return OneDevice(found.seconds, saved, max(found.memory.activations, saved), launches)

    def estimate(self, strategy: Strategy, cluster: Cluster) -> Estimate:
        """No strategy does less work than one device, and none stores less than its share of the weights."""
        s, count = strategy, strategy.microbatches
        one, weights = self.one_device(s.remat), self._weights(s.sizes, s.fsdp, cluster)
        work = one.seconds / cluster.gpus
        stepping = self.optimizer.seconds(cluster, int(weights.trained))
        state = weights.stored + self.optimizer.state * weights.trained
        share = 1 / (s.dp * s.ep * s.cp * s.tp * count)
        least = weights.pending if s.pp > 1 else max(weights.trained, one.saved * share)

        unsplit = 1 + (s.tp - 1) * _UNSPLIT[s.sequence_parallel, s.remat]
        in_flight = min(1, count / s.pp)
        activations = share * (one.saved * unsplit * in_flight + one.peak - one.saved)
        stays_gathered = s.pp > 1 or not s.regather_weights or (not s.fsdp and weights.used != weights.stored)
        gathered = weights.used * (1 if stays_gathered else 2 * bool(s.fsdp) / self._layers)
        gradients = weights.pending if s.pp > 1 or (count > 1 and s.sums_once) else weights.trained
        working = gathered + (activations + gradients if count > 1 or s.pp > 1 else max(activations, gradients))
        return Estimate(
            work + stepping, state + least, self._seconds(s, cluster, one, weights) + stepping, state, working
        )

    @property
    def _layers(self) -> int:
        return max(len(self.workload.layers.names), 1)

    @functools.cached_property
    def _head(self) -> float:
        """About how many layers' work comes after the last layer: that of the largest matrix outside them."""
        short, kept = self.workload.layers.short, self.workload.layers.kept
        inside = {id(x): x.numel() for name in kept for x in short.get_submodule(name).parameters()}
        largest = max((x.numel() for x in short.parameters() if id(x) not in inside), default=0)
        return largest * len(kept) / sum(inside.values())

    def _seconds(self, s: Strategy, cluster: Cluster, one: OneDevice, weights: _Weights) -> float:
        count = s.microbatches
        compute = one.seconds / cluster.gpus / count * weights.repeated
        compute *= 1 + _OVERHEAD * (math.log2(s.tp * s.cp) + (s.overlap_chunks > 1))
        compute += _WEIGHT_COPIES * weights.used / (cluster.memory_bandwidth * cluster.memory_efficiency)
        host = one.launches * cluster.launch * (1 + (s.tp > 1) * s.overlap_chunks + (s.cp > 1)) / s.pp
        compute = max(compute, host) if cluster.asynchronous else compute + host
        reducing, attending, routing = self._exchanges(s.sizes, cluster)
        again = s.remat == "full"
        waiting = reducing * (1 + again) / s.overlap_chunks + attending + routing * (2 + again)
        seconds = count * compute + waiting
        if s.pp > 1:
            total = self._layers + self._head
            uneven = max(math.ceil(total / s.pp), 1 + self._head) * s.pp / total
            bubble = max(1 + (s.pp - 1) / (3 * count), (2 * s.pp + 1) / (3 * count))
            host = _STAGE_LAUNCHES * self._tensors * cluster.launch
            return seconds * uneven * bubble + weights.gathering + weights.summing + host
        busy, regathering = seconds / count, weights.gathering * s.regather_weights
        if s.tp > cluster.gpus_per_node or (s.ep * s.cp > 1 and s.ep * s.cp * s.tp > cluster.gpus_per_node):
            # Activations queue behind the weights on the network, so that little of either is hidden.
            busy /= 4
        forward, backward = max(weights.gathering - busy / 3, 0), max(regathering - 2 * busy / 3, 0)
        summed = max(regathering + weights.summing - 2 * busy / 3, weights.summing / self._layers)
        sums = 1 if s.sums_once else count
        return (
            seconds + count * (forward + weights.gathering / self._layers) + (count - sums) * backward + sums * summed
        )

    def _groups_of(self, tp: int) -> dict[tuple[bool, bool], list[float]]:
        """By whether they are split over tp and whether they are experts: bytes stored, trained, used and pending."""
        workload, groups = self.workload, dict[tuple[bool, bool], list[float]]()
        split, dtype = workload.settings(tp, False)[0], workload.fixed.get("param_dtype")
        used = {name for names in workload.graph.names.values() for name in names}
        for name, weight in workload.module.named_parameters():
            if (twin := workload.layers.twin(name)) in used:
                size, own, cast = weight.numel(), weight.itemsize, (dtype or weight.dtype).itemsize
                sizes = own, own * weight.requires_grad, cast, max(own, cast) * weight.requires_grad
                group = groups.setdefault((twin in split, twin in workload.experts), [0.0] * 4)
                group[:] = (total + size * n for total, n in zip(group, sizes))
        return groups

    def _weights_of(self, sizes: tuple[int, ...], fsdp: tuple[str, ...], cluster: Cluster) -> _Weights:
        mesh, groups = MeshShape(AXES, sizes), self._groups(sizes[-1])
        totals, seconds = [0.0] * 6, functools.partial(_seconds, cluster, mesh)
        for (is_split, is_expert), (stored, trained, used, pending) in groups.items():
            ways = mesh.size("pp", *["tp"] * is_split, *["ep"] * is_expert)
            sharing = [axis for axis in DATA_AXES if not (is_expert and axis == "ep")]
            storing = [axis for axis in sharing if axis in fsdp]
            shards = mesh.size(*storing)
            others = seconds("all_reduce", [axis for axis in sharing if axis not in fsdp], pending / ways / shards)
            summing = seconds("reduce_scatter", storing, pending / ways) + others
            own = stored / shards, trained / shards, used, pending
            found = *(n / ways for n in own), seconds("all_gather", storing, used / ways), summing
            totals = [total + n for total, n in zip(totals, found)]
        whole = sum(group[0] for (is_split, _), group in groups.items() if not is_split)
        repeated = 1 + (sizes[-1] - 1) * whole / max(sum(group[0] for group in groups.values()), 1)
        return _Weights(*totals, repeated=repeated)  # type: ignore[misc]

    def _exchanges_of(self, sizes: tuple[int, ...], cluster: Cluster) -> tuple[float, float, float]:
        """The seconds in a step's forward of the all-reduces over tp, the gathers over cp, and the all-to-alls."""
        workload, mesh = self.workload, MeshShape(AXES, sizes)
        dtype, routes = workload.fixed.get("param_dtype"), workload.graph.routes

        def size(values: Iterable[Value], times: Callable[[int], float] = lambda _: 1) -> float:
            total = sum(math.prod(v.shape) * (dtype or v.dtype).itemsize * times(at) for at, v in enumerate(values))
            return total * self._depth / mesh.size("pp", *DATA_AXES)

        reduced = size(self._reduced) + size(route.outputs[0] for route in routes)
        keys = size(value for op in workload.attention for value in op.inputs[1:3]) * mesh.size("cp") / mesh.size("tp")
        rows = size((route.inputs[0] for route in routes), lambda at: routes[at].inputs[1].shape[1])
        seconds = functools.partial(_seconds, cluster, mesh)
        return (
            seconds("all_reduce", ["tp"], reduced),
            seconds("all_gather", ["cp"], keys),
            2 * seconds("all_to_all", ["ep"], rows),
        )

    @functools.cached_property
    def _reduced(self) -> list[Value]:
        blocks = self.workload.inference.tensor_parallel.blocks(None, vocabulary=True)
        return [layer.output for block in blocks for layer in block.rows if len(layer.weight.shape) == 2]


def _seconds(cluster: Cluster, mesh: MeshShape, kind: str, axes: list[str], size: float) -> float:
    """Of a collective on a tensor of `size` bytes."""
    ranks = mesh.size(*axes)
    if ranks == 1 or not size:
        return 0.0
    sent = size * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
    return collective_seconds(cluster, mesh, kind, axes, sent)[1]
