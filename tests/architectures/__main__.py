"""Compares the architectures of transformers with one device, and checks that their plans scale."""

import argparse
import fnmatch
import gc
import json
import pathlib
import sys
import textwrap
import warnings

import torch
import transformers

from tests.architectures import report
from tests.architectures.building import ARCHITECTURES
from tests.architectures.isolation import reports_of
from tests.architectures.sweep import FLAT, RIGHT, SIZES, sweep

KEPT = pathlib.Path(__file__).parents[2] / "build" / "architectures.json"
WARM_UP = ("llama", "bert", "vit")
"""These run before the first fork, so that every process finds the common ops imported and cached."""


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llava or 'qwen*'; by default, all")
    parser.add_argument("--failed", action="store_true", help="skip those that passed or were not built last time")
    parser.add_argument("--batches", type=int, choices=range(len(SIZES) + 1), default=len(SIZES), help="to compare")
    parser.add_argument("--no-scaling", action="store_true", help="do not plan at dp=2 and dp=64")
    parser.add_argument("--results", type=pathlib.Path, default=KEPT, help="the file in which results are kept")
    parser.add_argument(
        "--publish", action="store_true", help="run nothing, and write the kept results into the manual"
    )
    options = parser.parse_args(arguments)
    for pattern in options.names:
        if not fnmatch.filter(ARCHITECTURES, pattern):
            parser.error(f"no architecture matches {pattern!r}")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    if options.publish:
        if missing := ARCHITECTURES.keys() - results.keys():
            parser.error(f"{len(missing)} architectures have no result yet; run with --failed")
        report.write(results)
        return 0
    names = [name for name in ARCHITECTURES if any(fnmatch.fnmatch(name, p) for p in options.names or "*")]
    if options.failed:
        names = [name for name in names if name not in results or report.falls_short(results[name])]
    checks = SIZES[: options.batches], not options.no_scaling
    _prepare(checks, WARM_UP if len(names) > len(WARM_UP) else ())
    options.results.parent.mkdir(exist_ok=True)
    for name in names:
        result = reports_of(sweep, name, *checks)
        results[name] = results.get(name, {}) | result if result["built"] else result
        if not result["built"]:
            print(f"not built: {name}\n{textwrap.indent(result['why not'], '    ')}")
        if result.get("verdict", RIGHT) != RIGHT:
            print(f"{result['verdict']}: {name}\n{textwrap.indent(result['detail'], '    ')}")
        if result.get("scaling", FLAT) != FLAT:
            print(f"{result['scaling']}: {name}\n{textwrap.indent(result['growth'], '    ')}")
        options.results.write_text(json.dumps(results, indent=1))
    print(report.summary({name: results[name] for name in names}))
    return int(any(report.fails(results[name]) for name in names))


def _prepare(checks, warm_up):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for name in warm_up:
        list(sweep(name, *checks))
    # A collection in a forked process would touch, and so copy, every object of this one.
    gc.freeze()
    gc.set_threshold(50_000)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
