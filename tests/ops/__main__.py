"""Sweeps PyTorch's `op_db`. Without arguments it runs every entry, and writes the results into the manual."""

import argparse
import fnmatch
import sys

import torch
from tqdm import tqdm

from tests.ops import report
from tests.ops.samples import DTYPES, ENTRIES
from tests.ops.sweep import RULE, SAMPLES, sweep


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.ops", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db, such as topk or 'linalg.*'")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="samples for each entry")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and the meshes")
    others = ["float32", "bfloat16", "complex128", "int64", "bool"]
    parser.add_argument("--dtype", choices=others, help="in place of float64")
    options = parser.parse_args(arguments)
    if options.samples < 1:
        parser.error("--samples must be at least 1")
    for pattern in options.names:
        if not fnmatch.filter(ENTRIES, pattern):
            parser.error(f"no entry of op_db matches {pattern!r}")
    names = [name for name in ENTRIES if any(fnmatch.fnmatch(name, pattern) for pattern in options.names or "*")]
    dtypes = [getattr(torch, options.dtype)] if options.dtype else DTYPES
    torch.set_num_threads(1)
    outcomes = []
    for name in tqdm(names, unit="entry", leave=False, disable=None):
        outcomes.append(outcome := sweep(name, options.samples, options.seed, dtypes))
        if outcome.verdict != RULE:
            tqdm.write("\n    ".join([f"{outcome.verdict}: {name}", *outcome.detail.splitlines()]))
    print(report.summary(outcomes))
    if rounded := {outcome.name: outcome.rounded for outcome in outcomes if outcome.rounded}:
        runs = f"{sum(rounded.values()):,} of {sum(outcome.runs for outcome in outcomes):,} runs"
        print(f"\n{runs} were less accurate than one device, from terms added in bfloat16: {', '.join(rounded)}")
    if not arguments:
        report.write(outcomes)
    return int(any(map(report.fails, outcomes)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
