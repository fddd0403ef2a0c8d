"""The clocks of one rank: its host, its device's stream, and a stream for each link."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

import attrs

from shardlang.display.timeline import Span
from shardlang.graph.transfers import Transfer, bytes_sent
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.links import collective_seconds
from shardlang.simulation.op_costs import Kernels, OpCost

COMPUTE = "compute"
"""The lane of the device's own stream."""
_STEP_LAUNCHES = 4
"""What either half of a collective costs the host, in ops: an autograd function, a buffer, its view and the call."""


@attrs.frozen
class Phase:
    """A stretch of one rank's time, at whose start and end its links are idle."""

    compute: float
    communication: float
    """The seconds for which the device waits for a collective."""
    spans: tuple[Span, ...] = attrs.field(repr=False)
    """They start from 0."""

    @property
    def seconds(self) -> float:
        return self.compute + self.communication


class Streams:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.now = self._host = self._waited = self._since = 0.0
        self._doing = "forward"
        self._idle_from: dict[str, float] = {}
        self._spans: list[Span] = []
        self._busy: dict[str, float] = collections.defaultdict(float)
        self._marks: dict[Hashable, tuple[float, float, float, dict[str, float]]] = {}
        self._repeated_compute = self._repeated_wait = 0.0

    def begin(self, doing: str) -> None:
        """Ends the device's current span. What it does from now on is of this kind."""
        if self.now > self._since:
            self._spans.append(Span(COMPUTE, self._doing, self._since, self.now))
        self._doing, self._since = doing, self.now

    def phase(self) -> Phase:
        self.wait(max(self._idle_from.values(), default=0.0))
        self.begin(self._doing)
        compute = self.now - self._waited + self._repeated_compute
        return Phase(compute, self._waited + self._repeated_wait, tuple(self._spans))

    def mark(self, stretch: Hashable, times: int) -> None:
        """Called at both ends of a stretch, it counts that stretch `times` more, without spans.

        The host, or a link, that is slower than the device in the stretch falls behind by that much each time.
        """
        if stretch not in self._marks:
            self._marks[stretch] = self.now, self._waited, self._host, dict(self._busy)
            return
        start, waited, host, busy = self._marks.pop(stretch)
        period, waited = self.now - start, self._waited - waited
        self._repeated_compute += times * (period - waited)
        self._repeated_wait += times * waited
        self._host += times * (self._host - host - period)
        for link, idle_from in self._idle_from.items():
            sending = self._busy[link] - busy.get(link, 0.0)
            self._idle_from[link] = max(idle_from + times * (sending - period), min(idle_from, self.now + sending))

    def run(self, kernels: Kernels, of: OpCost) -> None:
        self.move(kernels.bytes, kernels.launches, kernels.flops and kernels.flops / self._flops(of))
        if kernels.other_bytes:
            self.move(kernels.other_bytes, 0)

    def move(self, size: float, launches: int, arithmetic: float = 0.0) -> None:
        """Runs kernels that read and write `size` bytes, while they do `arithmetic` seconds of products."""
        cluster = self.cluster
        seconds = max(arithmetic, size / (cluster.memory_bandwidth * cluster.memory_efficiency))
        self._host += launches * cluster.launch
        if cluster.asynchronous:
            self.now = max(self.now + seconds, self._host)
        else:
            self.now += seconds + launches * cluster.launch

    def _flops(self, op: OpCost) -> float:
        cluster = self.cluster
        # Tensor cores multiply twice as many 8-bit numbers as 16-bit ones, and float64 runs at half of float32's rate.
        peak = cluster.flops * 2 if op.itemsize < 4 else cluster.float32_flops * 4
        return peak / op.itemsize * (cluster.attention_efficiency if op.is_attention else cluster.matmul_efficiency)

    def wait(self, until: float) -> None:
        if until > self.now:
            doing = self._doing
            self.begin("waiting")
            self._waited, self.now = self._waited + until - self.now, until
            self.begin(doing)

    def start(self, transfers: Sequence[Transfer], spare: bool = False) -> float:
        """Packs a step's buffer and starts its collective, if it has one. Returns the time at which that ends."""
        first = transfers[0]
        if first.action != "none":
            self.move(_packing(transfers, spare), _STEP_LAUNCHES + len(transfers))
        if not first.communicates:
            return self.now
        return self._send(transfers)

    def exchange(self, transfer: Transfer) -> None:
        """An uneven all-to-all. The host needs its counts, and so cannot launch ahead of it."""
        self.wait(self._send([transfer]))
        self._host = self.now

    def _send(self, transfers: Sequence[Transfer]) -> float:
        kind, axes = transfers[0].action, transfers[0].group
        link, seconds = collective_seconds(self.cluster, transfers[0].source.mesh, kind, axes, bytes_sent(transfers))
        start = max(self.now, self._idle_from.get(link, 0.0))
        end = self._idle_from[link] = start + seconds
        self._busy[link] += seconds
        self._spans.append(Span(link, "collective", start, end, f"{kind} over {','.join(axes)}"))
        return end

    def finish(self, transfers: Sequence[Transfer], end: float) -> None:
        """Waits for a step that ends at `end`, and unpacks its buffer."""
        if transfers[0].communicates:
            self.wait(end)
            self.move(_unpacking(transfers), _STEP_LAUNCHES + len(transfers))


def _packing(transfers: Sequence[Transfer], spare: bool) -> int:
    """The bytes that are read and written to fill the buffer. A lone tensor that lies as it is sent needs none."""
    first = transfers[0]
    scatters = first.action in ("reduce_scatter", "all_to_all")
    as_it_is = _joins_rows(first, scatters=True) if scatters else first.action != "all_reduce" or spare
    if first.communicates and len(transfers) == 1 and as_it_is and first.dtype == first.wire_dtype:
        return 0
    size = sum(t.buffer_bytes if scatters else t.piece_bytes for t in transfers)
    return size + size * first.dtype.itemsize // first.wire_dtype.itemsize


def _unpacking(transfers: Sequence[Transfer]) -> int:
    first = transfers[0]
    gathers, dtype = first.action in ("all_gather", "all_to_all"), first.cast or first.dtype
    if dtype == first.wire_dtype and (not gathers or (len(transfers) == 1 and _joins_rows(first, scatters=False))):
        return 0
    size = sum(t.buffer_bytes if gathers else t.piece_bytes for t in transfers)
    return size + size * dtype.itemsize // first.wire_dtype.itemsize


def _joins_rows(transfer: Transfer, scatters: bool) -> bool:
    """Whether the ranks' chunks lie one after another in the whole tensor."""
    split = transfer.target if scatters else transfer.source
    dim = split.split(transfer.group[0])[0]
    return all(n == 1 for n in split.largest_shape(transfer.shape)[:dim])
