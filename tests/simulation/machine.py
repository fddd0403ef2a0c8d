"""Simulated steps beside real ones, on the slow-network benchmark's link and a `Cluster` that is measured there."""

import itertools
import statistics
import sys

import attrs
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.display.units import byte_size, duration
from shardlang.examples import llama
from shardlang.simulation.cluster import Cluster
from tests.benchmarks import harness
from tests.benchmarks.link import Link
from tests.benchmarks.slow_network import LATENCY, RANKS
from tests.benchmarks.work import make_config
from tests.memory import peak_memory

RATE = 3e8
"""The link's bytes a second."""
DP, TP, BOTH = {"dp": RANKS}, {"tp": RANKS}, {"dp": 2, "tp": RANKS // 2}


@attrs.frozen
class Layout:
    mesh: dict
    width: int
    layers: int
    batch: int
    length: int
    fsdp: bool = False
    sequence_parallel: bool = False
    checkpointed: bool = False
    vocab: int = 0
    """With a vocabulary it is a whole language model, and otherwise the benchmark's decoder."""
    microbatches: int = 1
    adam: bool = False
    options: dict = attrs.Factory(dict)

    def but(self, **changes):
        return attrs.evolve(self, **changes)


# The first three are the rows of the slow-network benchmark.
FSDP = Layout(DP, 256, 16, 8, 128, fsdp=True)
TENSOR = Layout(TP, 1024, 4, 4, 256)
SEQUENCE = TENSOR.but(sequence_parallel=True)
MIDDLE = Layout(DP, 512, 4, 8, 256)
COMPILED = MIDDLE.but(layers=2, options={"compile": True})
LAYOUTS = {
    "fully sharded": FSDP,
    "fully sharded, `overlap=False`": FSDP.but(options={"overlap": False}),
    "fully sharded, `regather_weights=False`": FSDP.but(options={"regather_weights": False}),
    "tensor parallel": TENSOR,
    "tensor parallel, `overlap=False`": TENSOR.but(options={"overlap": False}),
    "tensor parallel, `overlap_chunks=4`": TENSOR.but(options={"overlap_chunks": 4}),
    "sequence parallel": SEQUENCE,
    "sequence parallel, `overlap_chunks=4`": SEQUENCE.but(options={"overlap_chunks": 4}),
    "sequence parallel, `regather_activations=True`": SEQUENCE.but(options={"regather_activations": True}),
    "data parallel, Adam": MIDDLE.but(adam=True),
    "fully sharded, checkpointed": MIDDLE.but(fsdp=True, checkpointed=True),
    "fully sharded and sequence parallel": MIDDLE.but(mesh=BOTH, fsdp=True, sequence_parallel=True),
    "fully sharded, 8,192 classes, Adam": MIDDLE.but(fsdp=True, layers=2, vocab=8192, adam=True),
    "tensor parallel, 8,192 classes": MIDDLE.but(mesh=TP, layers=2, batch=4, vocab=8192),
    "fully sharded, 3 microbatches, Adam": MIDDLE.but(fsdp=True, batch=4, microbatches=3, adam=True),
    "tensor parallel, 3 microbatches": MIDDLE.but(mesh=TP, batch=2, microbatches=3),
    "sequence parallel, 8,192 classes, `compile=True`": COMPILED.but(mesh=TP, sequence_parallel=True, vocab=8192),
    "fully sharded, checkpointed, `compile=True`": COMPILED.but(fsdp=True, checkpointed=True),
}


def step_and_plan(layout):
    """A function that runs one training step, the step's plan, and the bytes of its weights and data."""
    config = make_config(layout.width, layout.sequence_parallel, layout.layers)
    config = attrs.evolve(config, vocab=layout.vocab or config.vocab)
    mesh, whole = sl.Mesh.distributed(layout.mesh), llama.init(config)
    types = llama.storage_types(config, layout.fsdp)

    @sl.shard_fn(**layout.options)
    def loss(params, x) -> "<dp: P>":
        if layout.vocab:
            return F.cross_entropy(llama.logits(params, x, config).flatten(0, 1), x.flatten())
        if not layout.checkpointed:
            return llama.decoder(params["layers"], x, config).square().mean()
        for weights in params["layers"]:
            x = checkpoint(llama.decoder, [weights], x, config, use_reentrant=False)
        return x.square().mean()

    used = list(whole) if layout.vocab else ["layers"]
    params = sl.shard({key: whole[key] for key in used}, {key: types[key] for key in used}, mesh=mesh)
    if layout.vocab:
        x = sl.shard(torch.randint(layout.vocab, (layout.batch, layout.length)), llama.BATCH, mesh=mesh)
    else:
        x = sl.shard(torch.randn(layout.batch, layout.length, layout.width), config.residual, mesh=mesh)
    weights, batches = list(llama.named(params).values()), [x] * layout.microbatches
    optimizer = torch.optim.Adam(weights, lr=0.0, fused=True) if layout.adam else None
    accumulated = sl.accumulate(lambda x: loss(params, x))

    def step():
        if layout.microbatches > 1:
            accumulated(batches)
        else:
            loss(params, x).backward()
        if optimizer:
            optimizer.step()
        for weight in weights:
            weight.grad = None

    plan = accumulated.plan(batches) if layout.microbatches > 1 else loss.plan(params, x)
    return step, plan, sum(local.nbytes for local in sl.local_tensors([*weights, x]))


def peak_allocated(step):
    """How far the allocator's bytes rise during a step. Unlike `peak_memory`, it sees inside compiled code."""
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def error(simulated, measured):
    return f"{simulated / measured - 1:+.1%}"


def table(clock, rounds, only=""):
    rows = []
    with harness.fake_ranks(RANKS), Link(clock, RATE, LATENCY).installed() as link:
        for name, layout in LAYOUTS.items():
            if only not in name:
                continue
            (step, plan, given), seconds = step_and_plan(layout), []
            peak = given + peak_allocated(step) if layout.options.get("compile") else peak_memory(step)
            # A shared machine's speed drifts from minute to minute.
            cluster = Cluster.measure("cpu", clock=link.now)
            for _ in range(rounds):
                start = link.now()
                step()
                seconds.append(link.now() - start)
            found, took = plan.simulate(cluster, "adam" if layout.adam else None), statistics.median(seconds)
            exposed = f"{found.time.communication / found.seconds:.0%}"
            rows.append([name, str(layout.width), duration(took), error(found.seconds, took), exposed])
            rows[-1] += [byte_size(peak), error(found.peak_bytes, peak)]
            print(*rows[-1], sep="  ", file=sys.stderr)
    header = ["layout", "width", "real step", "error", "exposed, by the simulation", "real peak", "error"]
    return harness.table(header, rows)
