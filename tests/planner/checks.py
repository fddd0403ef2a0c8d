"""The measurements behind the tables of docs/planner.md."""

import copy
import csv
import multiprocessing
import statistics
import sys
import time

import torch
import transformers

import shardlang as sl
from shardlang.display.units import byte_size, duration
from shardlang.planner.planner import Planner
from shardlang.planner.strategies import Strategy
from tests.benchmarks import harness
from tests.benchmarks.link import Link
from tests.benchmarks.slow_network import LATENCY, RANKS
from tests.planner.models import DEEPSEEK, LLAMA_8B, LLAMA_70B, MIXED, llama, on_meta
from tests.simulation.machine import RATE, error
from tests.simulation.published import GIB, POWER, per_op_policy

SEARCHES = {
    "Llama 3 8B": (LLAMA_8B, 512, 8192, "H100", 16),
    "Llama 3 70B": (LLAMA_70B, 2048, 8192, "H100", 128),
    "DeepSeek-V3": (DEEPSEEK, 15360, 4096, "H800", 256),
}


def described(choice):
    _, _, mesh, fsdp, remat, microbatches, also, _ = choice._row
    parts = [mesh, f"fsdp over {fsdp}" * (fsdp != "-"), f"{remat} remat" * (remat != "-")]
    parts += [f"{microbatches} microbatches" * (choice.microbatches > 1), also.strip("-")]
    return ", ".join(filter(None, parts))


def shown(row):
    print(*row, sep="  ", file=sys.stderr)
    return row


def _timed_search(name):
    torch.set_num_threads(1)
    config, rows, length, gpu, nodes = SEARCHES[name]
    model, batch = on_meta(config, rows, length)
    start = time.process_time()
    best = sl.search(model, batch, sl.Cluster(gpu, nodes), **MIXED)[0]
    took = f"{time.process_time() - start:.1f} s"
    return [name, f"{8 * nodes:,} {gpu}", f"{rows:,} x {length:,}", took, described(best), duration(best.seconds)]


def times():
    """How long a search takes, each in a new process."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [shown(pool.apply(_timed_search, (name,))) for name in SEARCHES]
    return harness.table(["model", "GPUs", "batch", "search", "first choice", "its step"], rows)


def extrapolation_errors(model, batch, cluster, strategies, **options):
    """Each strategy's `Choice`, with the simulation of its full plan."""
    planner = Planner(model, batch, cluster, "adam", options)
    for strategy in strategies:
        choice = planner.choice(strategy, *planner.simulate(strategy, cluster))
        yield choice, choice.plan().simulate(cluster)


def errors():
    """The figures of choices, beside the simulation of their full plans."""
    split = {"fsdp": ("dp",), "sequence_parallel": True}
    loop = {"sums_once": False}
    cases = {
        "Llama 3 8B": [
            Strategy(dp=128, fsdp=("dp",), microbatches=4, **loop),
            Strategy(dp=128, remat="full"),
            Strategy(dp=32, tp=4, **split, overlap_chunks=4, microbatches=8),
            Strategy(pp=4, dp=32, fsdp=("dp",), microbatches=16),
            Strategy(pp=4, dp=8, tp=4, **split, remat="full", microbatches=32),
        ],
        "Llama 3 70B": [
            Strategy(dp=512, cp=2, fsdp=("dp", "cp"), remat="selective", microbatches=4, **loop),
            Strategy(dp=64, cp=2, tp=8, fsdp=("dp", "cp"), sequence_parallel=True, microbatches=32, **loop),
            Strategy(pp=8, dp=16, tp=8, **split, microbatches=128),
        ],
        "DeepSeek-V3": [
            Strategy(dp=32, ep=32, cp=2, fsdp=("dp", "ep", "cp"), remat="full", microbatches=3, **loop),
            Strategy(pp=16, dp=4, ep=32, fsdp=("dp", "ep"), remat="full", microbatches=120),
        ],
    }
    rows = []
    for name, strategies in cases.items():
        config, count, length, gpu, nodes = SEARCHES[name]
        for choice, full in extrapolation_errors(
            *on_meta(config, count, length), sl.Cluster(gpu, nodes), strategies, **MIXED
        ):
            row = [name, described(choice), duration(full.seconds), error(choice.seconds, full.seconds)]
            rows.append(shown([*row, byte_size(full.peak_bytes), error(choice.peak_bytes, full.peak_bytes)]))
    return harness.table(["model", "choice", "step, by the full plan", "error", "peak", "error"], rows)


def published_step(run, model, batch, cluster, options):
    """The simulation of a published layout. With tensor parallelism or stages, it gets the best chunks and schedule."""
    sizes = {axis: int(run[axis]) for axis in ("pp", "dp", "cp", "tp")}
    fsdp = tuple(axis for axis in ("dp", "cp") if sizes[axis] > 1)
    if run["activation_checkpointing"] != "full":
        inputs, remat = dict.fromkeys(batch, "<dp: S(0)>"), {"model.layers.*": per_op_policy()}
        model = sl.parallelize(copy.deepcopy(model), {}, inputs, fsdp, sl.Mesh.abstract(sizes), remat=remat, **options)
        return sl.plan(model, **batch, use_cache=False).simulate(cluster)
    count = len(batch["labels"]) // sizes["dp"] if sizes["pp"] > 1 else 1
    layout = {"fsdp": fsdp, "remat": "full", "sequence_parallel": sizes["tp"] > 1, "microbatches": count}
    planner = Planner(model, batch, cluster, "adam", options)
    strategies = [Strategy(**sizes, **layout, overlap_chunks=n) for n in ((1, 4) if sizes["tp"] > 1 else (1,))]
    return min((planner.simulate(strategy, cluster)[1] for strategy in strategies), key=lambda found: found.seconds)


def published(path):
    """The first choice beside torchtitan's layout for the same model, batch and GPUs, both by simulation."""
    with open(path, newline="", encoding="utf-8") as file:
        runs = list(csv.DictReader(file))
    rows = []
    for run in runs:
        config = llama(*(int(run[name]) for name in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")))
        count = int(run["dp"]) * int(run["micro_batch"].split()[0]) * int(run["grad_accum"])
        model, batch = on_meta(config, count, int(run["seq_len"]))
        cluster = sl.Cluster("H100", int(run["gpus"]) // 8, memory=95 * GIB, memory_bandwidth=2.4e12)
        cluster, options = cluster.replace(flops=cluster.flops * POWER), MIXED | {"compile": run["compile"] == "1"}
        theirs, best = (
            published_step(run, model, batch, cluster, options),
            sl.search(model, batch, cluster, **options)[0],
        )
        row = [
            run["model"],
            int(run["gpus"]),
            f"{count:,} x {int(run['seq_len']):,}",
            "yes" if options["compile"] else "no",
        ]
        row += [duration(theirs.seconds) + " (does not fit)" * (not theirs.fits), described(best)]
        rows.append(shown([*row, f"{best.seconds / theirs.seconds:.3f}"]))
    header = ["model", "GPUs", "batch", "compiled", "the published layout's step", "first choice", "its time over that"]
    return harness.table(header, rows)


def measured(tries=32, rounds=5, config=llama(4, 512, 8, 4, 1408, 2048), length=128):  # noqa: B008
    """Runs the printed code of the choices for a small model on the slow network, and times it."""
    torch.manual_seed(0)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(config.vocab_size, (8, length))
    batch, steps = {"input_ids": ids, "labels": ids}, {}
    with harness.fake_ranks(RANKS), Link("cpu", RATE, LATENCY).installed() as link:
        cluster = sl.Cluster.measure("cpu", clock=link.now)
        # The link has one end, so it cannot show a pipeline's bubble.
        usual, more = (
            sl.search(model, batch, cluster, optimizer="sgd", mesh={"pp": 1}, tries=n) for n in (None, tries)
        )
        choices = {described(choice): choice for choice in (*usual, *more)}
        for name, choice in choices.items():
            exec(str(choice), scope := {"model": copy.deepcopy(model)})
            steps[name] = scope["train_step"]
            steps[name](batch)
        seconds = {name: [] for name in steps}
        for _ in range(rounds):
            for name, step in steps.items():
                start = link.now()
                step(batch)
                seconds[name].append(link.now() - start)
    took = {name: statistics.median(own) for name, own in seconds.items()}
    order, first = sorted(took, key=took.get), described(usual[0])
    rows = [
        [f"{place} of {len(order)}", name + " (**the first choice**)" * (name == first), duration(took[name])]
        + [f"{took[name] / took[order[0]]:.3f}", error(choices[name].seconds, took[name])]
        for place, name in enumerate(order, 1)
        if place <= 5 or name in (first, order[len(order) // 2], order[-1])
    ]
    return harness.table(["place", "choice", "real step", "over the best", "error of `seconds`"], rows)
