"""Runs every benchmark, each in a process of its own, and prints the tables of docs/performance.md."""

import pathlib
import re
import subprocess
import sys
import time

from tests.benchmarks import harness

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "performance.md"
# Each of these prints one table. The first group is wider on a GPU.
STEPS = ["step", "step --sequence-parallel", "data_parallel", "data_parallel --fsdp", "accumulation", "hugging_face"]
RUNS = [*STEPS, "passes", "compiled", "loading", "call", "optimizer", "boundary", "simulator", "planning"]
RUNS += ["slow_network", "sizes", "decoding", "buckets", "muon", "pipelines", "experts"]


def caption(run):
    return f"From `python -m tests.benchmarks.{run}`:\n\n"


def with_table(text, run, table):
    """The page's text, with `table` in place of the one under the caption of `run`."""
    text, found = re.subn(re.escape(caption(run)) + r"(\|.*\n)+", lambda _: caption(run) + table, text)
    if found != 1:
        raise ValueError(f"{PAGE.name} must have one table under {caption(run).strip()!r}, but has {found}.")
    return text


def main():
    options = harness.parser(__doc__)
    options.allow_abbrev = False
    options.add_argument("--write", action="store_true", help=f"also put the tables into docs/{PAGE.name}")
    args = harness.parse(options)
    if args.write and args.device != "cpu":
        options.error(f"--write is for CPU figures, which are what docs/{PAGE.name} describes")
    shared, failed = [word for word in sys.argv[1:] if word != "--write"], []
    # The slow network is a model for the CPU.
    for run in [run for run in RUNS if args.device == "cpu" or run != "slow_network"]:
        widths = ["--widths", "1024", "4096"] if args.device == "cuda" and run in STEPS else []
        command, start = ["-m", *f"tests.benchmarks.{run}".split(), *widths, *shared], time.perf_counter()
        done = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, encoding="utf-8")
        print(f"{run} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        if done.returncode:
            failed.append(" ".join(["python", *command]))
            continue
        print(caption(run) + done.stdout, flush=True)
        if args.write:
            PAGE.write_text(with_table(PAGE.read_text("utf-8"), run, done.stdout), "utf-8")
    if failed:
        sys.exit("Failed:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
