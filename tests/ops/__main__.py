"""`python -m tests.ops` sweeps all of `op_db` and writes docs/ops.md. With names or globs, it only reports on those."""

import argparse
import collections
import fnmatch
import sys
import time

import torch

from tests.ops.samples import ENTRIES
from tests.ops.sweep import CRASHED, RULE, SAMPLES, WRONG, sweep


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.ops", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db, such as topk or 'linalg.*'")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="samples for each entry")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for pattern in options.names:
        if not fnmatch.filter(ENTRIES, pattern):
            parser.error(f"no entry of op_db matches {pattern!r}")
    names = [name for name in ENTRIES if any(fnmatch.fnmatch(name, pattern) for pattern in options.names or "*")]
    torch.set_num_threads(1)
    outcomes = []
    for name in names:
        outcomes.append(outcome := sweep(name, options.samples, options.seed))
        if outcome.verdict != RULE:
            print(f"{outcome.verdict}: {name}", *outcome.detail.splitlines(), sep="\n    ", flush=True)
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    print(dict(counts), f"{sum(outcome.runs for outcome in outcomes)} runs, {time.process_time():.0f} CPU seconds")
    return bool(counts[WRONG] + counts[CRASHED])


if __name__ == "__main__":
    sys.exit(main())
