"""A long campaign of random programs: python -m tests.programs --minutes 10"""

import argparse
import collections
import itertools
import sys
import time

import torch

from tests.programs.faults import outcome, smallest
from tests.programs.generator import generate
from tests.programs.program import Program


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__.split(":")[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; each takes the next")
    options = parser.parse_args()
    torch.set_num_threads(1)
    test = Program.hold
    deadline, counts = time.monotonic() + 60 * options.minutes, collections.Counter()
    for seed in itertools.count(options.seed):
        if time.monotonic() > deadline:
            break
        program = generate(seed)
        kind = outcome(program, test)
        counts[kind] += 1
        if kind not in ("right", "refused") and counts[kind] <= 2:
            print(f"# seed {seed}: {kind}{smallest(program, test)!r}", flush=True)
    for kind, count in counts.most_common():
        print(f"{count:7} {kind}")
    sys.exit(bool(counts.keys() - {"right", "refused"}))


if __name__ == "__main__":
    main()
