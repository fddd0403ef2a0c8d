"""A long campaign of random programs. It prints each kind of fault as a short script, and then the counts."""

import argparse
import collections
import functools
import itertools
import sys
import time

import attrs
import torch

from tests.programs import generator, real_ranks, stages
from tests.programs.faults import outcome, smallest
from tests.programs.program import Program
from tests.ranks import Ranks

SHOWN_OF_A_KIND = 2


def campaign(test, meshes, options):
    deadline, counts = time.monotonic() + 60 * options.minutes, collections.Counter()
    for seed in itertools.count(options.seed):
        program = generator.generate(seed, meshes)
        if options.compile:
            program = attrs.evolve(program, options={**program.options, "compile": True})
        kind = outcome(program, test)
        counts[kind] += 1
        if kind not in ("right", "refused") and counts[kind] <= SHOWN_OF_A_KIND:
            print(f"# seed {seed}: {kind}{smallest(program, test)!r}", flush=True)
        if time.monotonic() > deadline:
            return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; each takes the next")
    parser.add_argument("--ranks", action="store_true", help="also run each program on 4 Gloo processes")
    parser.add_argument("--compile", action="store_true", help="give each program compile=True")
    parser.add_argument("--stages", action="store_true", help="use At(k), and run programs as pipelines too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with Ranks(4) as ranks:
        if options.stages:
            test = functools.partial(stages.hold, ranks=ranks if options.ranks else None)
            counts = campaign(test, stages.CALLS + stages.PIPELINES, options)
        elif options.ranks:
            counts = campaign(functools.partial(real_ranks.agree, ranks), real_ranks.MESHES, options)
        else:
            counts = campaign(Program.hold, generator.MESHES, options)
    for kind, count in counts.most_common():
        print(f"{count:7} {kind}")
    sys.exit(bool(counts.keys() - {"right", "refused"}))


if __name__ == "__main__":
    main()
