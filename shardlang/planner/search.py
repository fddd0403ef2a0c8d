"""`search`, which ranks the ways to train a module on a cluster."""

from __future__ import annotations

import contextlib
import gc
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import nn
from tqdm import tqdm

from shardlang.api.values import outside_a_trace
from shardlang.display.units import byte_size, counted, duration
from shardlang.errors import ShardTypeError, nearest_names, public, refuse
from shardlang.modules.settings import Settings
from shardlang.planner.abstract import Batch
from shardlang.planner.choices import Choices
from shardlang.planner.planner import Planner
from shardlang.planner.ranking import Ranking
from shardlang.planner.strategies import AXES, Pipeline, Strategy, meshes
from shardlang.runtime.mesh import Mesh
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.results import Simulation

_SEARCHED = ("types", "inputs", "fsdp", "pipeline", "remat")
_WANTED = 10
"""A strategy is not planned if its lower bound is slower than this many choices."""
_LAST_RESORTS = 4
"""How many of the strategies that seem to hold the least are planned before the search says that nothing fits.

If one does fit, as many more are planned in search of a faster one.
"""
_CHUNKS_MUST_GAIN = 0.04
"""The simulation leaves out that small products run slower, and is measured to flatter chunks by at least this."""
_LEAST_FIGURE = 10_000
"""A smaller size or rate was meant in gigabytes or teraflops."""
_LARGER_CLUSTERS = (2, 4, 8, 16, 32, 64)


@public
def search(
    module: nn.Module,
    batch: Batch,
    cluster: Cluster,
    *,
    optimizer: str | None = "adam",
    mesh: Mapping[str, int] | None = None,
    tries: int | None = None,
    **options: Any,
) -> Choices:
    """The ways to train `module` on all of a cluster's GPUs that fit in memory, fastest first, by simulation.

    Each has `mesh`, `options` for `sl.parallelize`, `microbatches`, `seconds`, `peak_bytes` and `limit`, and prints as
    code. If nothing fits, the error says by how much, and what would.

    Args:
        module: Is left as it is. It may be on the meta device.
        batch: The arguments for a whole step, with the rows in dimension 0: a dict of them by name, or a tuple.
        cluster: An `sl.Cluster`.
        optimizer: As for `plan.simulate`.
        mesh: Fixes the sizes of some axes, as in `{"pp": 1}`. The axes are pp, dp, ep, cp and tp.
        tries: How many strategies to plan. The default grows with the cluster, from 14 to 24.
        options: Those of `sl.parallelize` that every choice is to have, such as `param_dtype` and `compile`.
    """
    outside_a_trace("search")
    fixed = _checked(module, cluster, mesh, tries, options)
    with _progress() as bar, torch.enable_grad(), _rare_collections():
        planner = Planner(module, batch, cluster, optimizer, options)
        # A mixture's layers take several times as long to plan.
        tries = tries or min(max(14, cluster.gpus // 16), 16 if planner.workload.experts else 24)
        bar.reset(tries)
        run = _Search(planner, cluster, fixed)
        if not run.strategies:
            raise _no_mesh(planner, fixed)
        # Failures do not count, since whatever caused them is soon ranked last.
        while len(run.found) < tries and len(run.failures) < tries and run.plan(run.ranking.fastest(run.to_beat)):
            bar.update(len(run.found) - bar.n)
        if not run.fitting and run.plan_the_smallest(_LAST_RESORTS):
            for _ in range(_LAST_RESORTS):
                run.plan(run.ranking.fastest(run.to_beat))
        if not run.found:
            raise next(iter(run.failures.values()))
        if not run.fitting:
            raise _nothing_fits(run, fixed)
        run.compare_the_first_without_chunks()
    title = f"{type(module).__name__}, {counted(planner.workload.batch.rows, 'row')} a step, on {_named(cluster)}"
    return Choices((planner.choice(s, *run.found[s]) for s in run.fitting), title, _notes(run))


class _Search:
    def __init__(self, planner: Planner, cluster: Cluster, fixed: Mapping[str, int]) -> None:
        self.planner, self.cluster = planner, cluster
        self.strategies = list(planner.strategies(cluster, fixed))
        self.found: dict[Strategy, tuple[Pipeline | None, Simulation]] = {}
        self.failures: dict[Strategy, ShardTypeError] = {}
        if self.strategies:
            estimates = [planner.estimator.estimate(strategy, cluster) for strategy in self.strategies]
            self.ranking = Ranking(self.strategies, estimates, cluster.memory / (1 + cluster.reserve))

    @property
    def fitting(self) -> list[Strategy]:
        """Fastest first, without those whose chunks gain too little."""
        seconds = {strategy: found.seconds for strategy, (_, found) in self.found.items() if found.fits}

        def gains(s: Strategy) -> bool:
            return s.overlap_chunks == 1 or seconds[s] * (1 + _CHUNKS_MUST_GAIN) < seconds.get(_unchunked(s), math.inf)

        return sorted(filter(gains, seconds), key=seconds.__getitem__)

    def compare_the_first_without_chunks(self) -> None:
        while (plain := _unchunked(self.fitting[0])) not in {*self.found, *self.failures} and plain in self.strategies:
            self.plan(self.strategies.index(plain))

    @property
    def to_beat(self) -> float:
        return self.found[fitting[_WANTED - 1]][1].seconds if len(fitting := self.fitting) >= _WANTED else math.inf

    def plan(self, index: int | None) -> bool:
        """Whether there was a strategy to plan."""
        if index is None:
            return False
        strategy = self.strategies[index]
        try:
            self.found[strategy] = self.planner.simulate(strategy, self.cluster)
        except ShardTypeError as error:
            self.failures[strategy] = error
        self.ranking.record(index, self.found[strategy][1] if strategy in self.found else None)
        return True

    def plan_the_smallest(self, tries: int) -> bool:
        """Whether one of them fits."""
        return any(self.plan(self.ranking.smallest()) and self.fitting for _ in range(tries))


def _unchunked(strategy: Strategy) -> Strategy:
    return attrs.evolve(strategy, overlap_chunks=1)


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Tracing sets off many garbage collections, and a full one would visit all that PyTorch has imported."""
    with contextlib.ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


def _progress() -> tqdm:
    """A bar on a terminal or in a notebook, which would paint the standard error red."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    where = {"file": sys.stdout, "disable": False} if hasattr(shell, "kernel") else {"disable": None}
    return tqdm(desc="Planning", unit="plan", leave=False, **where)


def _checked(module: Any, cluster: Any, mesh: Any, tries: Any, options: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that `mesh` fixes."""
    if not isinstance(cluster, Cluster):
        raise refuse(f"sl.search takes a Cluster, but got {cluster!r}.", 'Pass sl.Cluster("H100", nodes=2).')
    for name in ("memory", "flops", "memory_bandwidth", "node_bandwidth", "network_bandwidth"):
        if (figure := getattr(cluster, name)) is not None and figure < _LEAST_FIGURE:
            advice = "A Cluster counts bytes and operations, as in memory=80 * 2**30 and flops=989e12."
            raise refuse(f"The cluster's {name} is only {figure:g}.", advice)
    if tries is not None and (type(tries) is not int or tries < 1):
        raise refuse(f"tries must be a positive whole number, but is {tries!r}.")
    if given := [name for name in _SEARCHED if name in options]:
        raise refuse(f"sl.search chooses {given[0]} itself.", "Edit a choice's options afterwards, and plan those.")
    if not isinstance(module, nn.Module):
        raise refuse(f"sl.search takes an nn.Module, but got a {type(module).__name__}.")
    Settings.of("parallelize", module, None, None, None, Mesh.abstract({"dp": 1}), options)
    if mesh is not None and not (isinstance(mesh, Mapping) and all(type(n) is int and n > 0 for n in mesh.values())):
        raise refuse(f"mesh gives the sizes of some axes, but is {mesh!r}.", 'It reads like mesh={"tp": 8, "pp": 1}.')
    fixed = {str(axis).strip().lower(): size for axis, size in (mesh or {}).items()}
    if unknown := [axis for axis in fixed if axis not in AXES]:
        raise refuse(f"The search has no axis {unknown[0]!r}.", nearest_names(unknown[0], AXES))
    return fixed


def _named(cluster: Cluster) -> str:
    return f"{counted(cluster.nodes, 'node')} of {cluster.gpus_per_node} x {cluster.gpu}"


def _sizes(mesh: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in mesh.items())


def _no_mesh(planner: Planner, fixed: Mapping[str, int]) -> ShardTypeError:
    gpus, rows, sizes = planner.cluster.gpus, planner.workload.batch.rows, planner.sizes(planner.cluster)
    for axis, size in fixed.items():
        if size not in sizes[axis]:
            what = f"{axis}={size} does not suit this module on {counted(gpus, 'GPU')}."
            return refuse(what, f"{axis} may be {', '.join(map(str, sizes[axis]))}.")
    allowed = sizes | {axis: [size] for axis, size in fixed.items()}
    if not (ways := sorted({mesh.dp * mesh.ep for mesh in meshes(gpus, gpus, allowed)})):
        return refuse(f"No mesh with {_sizes(fixed)} has {counted(gpus, 'rank')}.", "Fix fewer axes.")
    nearest = min((n * max(round(rows / n), 1) for n in ways), key=lambda n: (abs(n - rows), -n))
    return refuse(
        f"No mesh of {counted(gpus, 'GPU')} can split a batch of {counted(rows, 'row')} evenly.",
        f"The rows must be a multiple of one of {', '.join(map(str, ways))}. The nearest such batch has {nearest:,}.",
    )


def _nothing_fits(run: _Search, fixed: Mapping[str, int]) -> ShardTypeError:
    cluster, strategy = run.cluster, min(run.found, key=lambda s: run.found[s][1].peak_bytes)
    found = run.found[strategy][1]
    state = byte_size(found.memory.weights + found.memory.optimizer)
    what = (
        f"Nothing fits on {_named(cluster)}. The smallest choice that was found, on {_sizes(strategy.mesh)}, reserves "
        f"{byte_size(found.reserved_bytes)} of a GPU's {byte_size(cluster.memory)}, which is "
        f"{byte_size(found.reserved_bytes - cluster.memory)} too much. Weights and optimiser state take {state}."
    )
    remedies = [f"GPUs with {byte_size(found.reserved_bytes)}"]
    for factor in _LARGER_CLUSTERS:
        # The weights and their state shrink no faster than the cluster grows.
        if found.memory.weights + found.memory.optimizer < factor * cluster.memory:
            larger = _Search(run.planner, cluster.replace(nodes=cluster.nodes * factor), fixed)
            if larger.strategies and larger.plan_the_smallest(2):
                remedies.insert(0, f"{larger.cluster.nodes:,} nodes ({_sizes(larger.fitting[0].mesh)})")
                break
    less = (
        "Shorter sequences hold less" if 2 * found.memory.activations > found.peak_bytes else "Frozen weights hold less"
    )
    return refuse(what, f"It would fit on {', or on '.join(remedies)}. {less}, too.")


def _notes(run: _Search) -> list[str]:
    planner, workload = run.planner, run.planner.workload
    floor = planner.estimator.one_device(None).seconds / run.cluster.gpus
    fit = sum(found.fits for _, found in run.found.values())
    notes = [
        f"{len(run.found):,} of {len(run.strategies):,} strategies were planned, and {fit} of those fit. "
        f"One device's work, evenly divided, takes {duration(floor)}."
    ]
    if not workload.loss.is_scalar:
        notes += ["The module returns no loss, so the mean square of its first result stands in for yours."]
    if workload.loss.reduction is None and workload.batch.rows > 1:
        notes += ["The loss is no plain mean or sum over independent rows, so the batch is not cut into microbatches."]
    reasons = {str(error).partition("\n")[0]: strategy for strategy, error in run.failures.items()}
    notes += [f"A strategy on {_sizes(strategy.mesh)} was refused: {reason}" for reason, strategy in reasons.items()]
    return [*notes, *run.found[run.fitting[0]][1].notes]
