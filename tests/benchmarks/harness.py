"""What the benchmarks share: checking contenders, timing them in turns, and printing the ratios as Markdown."""

import argparse
import contextlib
import gc
import math
import statistics
import sys
import time

import attrs
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.benchmarks.work import LENGTHS, check
from tests.memory import peak_memory
from tests.ranks import Ranks

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def parser(description, widths=None):
    """The options that every benchmark takes, and `--widths` if it has default `widths`."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options.add_argument("--rounds", type=int, default=7, help="least turns that each contender takes")
    options.add_argument("--seconds", type=float, default=3, help="quick steps take more turns, to fill this time")
    options.add_argument("--turn", type=float, default=0.02, help="least seconds in the first contender's turn")
    options.add_argument(
        "--clock",
        choices=list(CLOCKS),
        default="cpu",
        help="'cpu' leaves out other programs' time; real ranks and GPUs always use 'wall'",
    )
    if widths:
        options.add_argument("--widths", type=int, nargs="+", choices=list(LENGTHS), default=widths)
    return options


def parse(options, argv=None):
    args = options.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        options.error("--device cuda needs a GPU, and PyTorch finds none")
    if args.rounds < 2:
        options.error("--rounds must be at least 2, to give a spread")
    torch.set_num_threads(1)
    return args


@contextlib.contextmanager
def fake_ranks(size, rank=0):
    """One rank of a process group whose collectives return at once, so that only overhead is left."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def interleave(steps, args, clock=None):
    """Seconds a call for each of `steps` in each round. They take turns, so drift hits all alike."""
    real = dist.is_initialized() and dist.get_backend() != "fake"
    clock = clock or CLOCKS["wall" if real or args.device == "cuda" else args.clock]

    def now():
        if args.device == "cuda":
            torch.cuda.synchronize()
        return clock()

    def turn(step, calls):
        if real:
            dist.barrier()
        start = now()
        for _ in range(calls):
            step()
        return (now() - start) / calls

    for step in steps.values():
        turn(step, 1)
    names, once = list(steps), [max(turn(step, 1), 1e-6) for step in steps.values()]
    calls = max(1, math.ceil(args.turn / once[0]))
    counts = torch.tensor([calls, max(args.rounds, int(args.seconds / (calls * sum(once))))], device=args.device)
    if real:
        dist.broadcast(counts, 0)
    calls, rounds = counts.tolist()
    times = {name: [] for name in names}
    # A full collection of everything that PyTorch imported would land in one contender's turn.
    gc.collect()
    gc.freeze()
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(turn(steps[name], calls))
    gc.unfreeze()
    return times


def ratio(times, baseline):
    """The lower quartile, median and upper quartile of the ratio within each round."""
    return statistics.quantiles([a / b for a, b in zip(times, baseline)], n=4, method="inclusive")


@attrs.frozen
class Figures:
    """Each contender's seconds in each round, and its peak bytes. The methods give cells of a table."""

    times: dict[str, list[float]]
    peaks: dict[str, int] = attrs.Factory(dict)

    def duration(self, name):
        seconds = statistics.median(self.times[name])
        unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
        return f"{seconds * scale:.{int(seconds * scale < 10)}f} {unit}"

    def time(self, name, to):
        low, middle, high = ratio(self.times[name], self.times[to])
        return f"{middle:.2f} ({low:.2f}\N{EN DASH}{high:.2f})"

    def memory(self, name, to):
        return f"{self.peaks[name] / self.peaks[to]:.2f}"


def compare(build, args, cases, ranks, memory=True):
    """Checks, times and measures the peak memory of the contenders of each case, on `ranks` ranks.

    A case is `(group, *settings)`, where `group` is "real" or "fake". `build(device, *settings)` returns the contenders
    by name, and the single-device contender that they must equal. Returns the `Figures` of each case that could run.
    """
    found = {}
    if args.device == "cuda" and torch.cuda.device_count() < ranks:
        print(f"Not run or checked on real ranks: that takes {ranks} GPUs.", file=sys.stderr)
    else:
        with Ranks(ranks, "nccl" if args.device == "cuda" else "gloo") as pool:
            # A fake group moves no data, so every case is checked on real ranks, wherever it is timed.
            for settings in dict.fromkeys(case[1:] for case in cases):
                real = ("real", *settings)
                found[real] = pool.run(_on_real_rank, build, args, settings, real in cases, memory, timeout=3600)[0]
    with fake_ranks(ranks):
        for case in cases:
            if case[0] == "fake":
                found[case] = _measure(build(args.device, *case[1:])[0], args, memory)
    return {case: found[case] for case in cases if case in found}


def _on_real_rank(build, args, settings, timed, memory):
    contenders, reference = build(args.device, *settings)
    check(contenders, reference)
    return _measure(contenders, args, memory) if timed else None


def _measure(contenders, args, memory):
    steps = {name: contender.step for name, contender in contenders.items()}
    return Figures(interleave(steps, args), {name: peak_memory(step) for name, step in steps.items() if memory})


def table(header, rows):
    """A Markdown table, as docs/performance.md holds it."""
    lines = ["| " + " | ".join(f"{c:,}" if isinstance(c, int) else c for c in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
