"""Measurement: interleaved timing, and ratios with their spread."""

import argparse
import contextlib
import gc
import math
import statistics
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.ranks import Ranks

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def parser(description):
    """The options that every benchmark takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options.add_argument("--rounds", type=int, default=15, help="turns that each contender takes")
    options.add_argument("--turn", type=float, default=0.05, help="least seconds in the first one's turn")
    options.add_argument(
        "--clock",
        choices=list(CLOCKS),
        default="wall",
        help="'cpu' leaves out other programs' time; real ranks and GPUs always use 'wall'",
    )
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
def fake_ranks(size):
    """Rank 0 of a process group whose collectives return at once, so that only overhead is left."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_two_ranks(fn, args, *rest):
    """Rank 0's result of `fn(args, *rest)` on two real ranks, or None where there is just one GPU."""
    if args.device == "cuda" and torch.cuda.device_count() < 2:
        print("Not run on real ranks: that takes two GPUs.")
        return None
    with Ranks(2, "nccl" if args.device == "cuda" else "gloo") as pool:
        return pool.run(fn, args, *rest, timeout=3600)[0]


def interleave(steps, args):
    """Seconds a call for each of `steps` in each round. They take turns, so drift hits all alike."""
    real = dist.is_initialized() and dist.get_backend() != "fake"
    clock = CLOCKS["wall" if real or args.device == "cuda" else args.clock]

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
        turn(step, 2)
    names = list(steps)
    calls = torch.tensor(math.ceil(args.turn / max(turn(steps[names[0]], 1), 1e-6)), device=args.device)
    if real:
        dist.broadcast(calls, 0)
    times = {name: [] for name in names}
    # A full collection of everything that PyTorch imported would land in one contender's turn.
    gc.collect()
    gc.freeze()
    for index in range(args.rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(turn(steps[name], max(1, int(calls))))
    gc.unfreeze()
    return times


def ratio(times, baseline):
    """The lower quartile, median and upper quartile of the ratio within each round."""
    return statistics.quantiles([a / b for a, b in zip(times, baseline)], n=4, method="inclusive")


def table(title, times, peaks=None):
    """Each contender's time, and peak memory if given, as a ratio to the first one's."""
    baseline = next(iter(times))
    lines = [title]
    for name, seconds in times.items():
        low, middle, high = ratio(seconds, times[baseline])
        line = f"  {name:<24}{statistics.median(seconds) * 1e3:10.4f} ms  {middle:6.2f}x"
        line += f"  (quartiles {low:.2f} to {high:.2f})"
        if peaks:
            line += f"  peak {peaks[name] / 2**20:8.2f} MiB  {peaks[name] / peaks[baseline]:.2f}x"
        lines.append(line)
    return "\n".join(lines)
