"""Checks `plan.simulate` against measurements, and prints a table of docs/simulation.md."""

import argparse
import pathlib
import re

import torch

from tests.simulation import machine, published

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "simulation.md"


def with_table(text, check, table):
    """The page's text, with `table` in place of the one under the caption of `check`."""
    pattern = rf"(From `python -m tests\.\w+ {check}[^`]*`:\n\n)(\|.*\n)+"
    text, found = re.subn(pattern, lambda match: f"{match[1]}{table}\n", text)
    if found != 1:
        raise ValueError(f"The page must have one table for {check!r}, but has {found}.")
    return text


def main():
    options = argparse.ArgumentParser(description=__doc__)
    checks = options.add_subparsers(dest="check", required=True)
    here = checks.add_parser("machine", help=machine.__doc__)
    here.add_argument("--clock", choices=["cpu", "wall"], default="cpu", help="'cpu' leaves out other programs' time")
    here.add_argument("--rounds", type=int, default=5, help="steps that are timed for each layout")
    here.add_argument("--only", default="", help="only the layouts whose names contain this")
    runs = checks.add_parser("published", help=published.__doc__)
    runs.add_argument("file", type=pathlib.Path, help="a CSV file with a row for each run")
    for check in (here, runs):
        check.add_argument("--write", action="store_true", help=f"also put the table into docs/{PAGE.name}")
    args = options.parse_args()
    if args.check == "published" and not args.file.is_file():
        options.error(f"{args.file} is not a file")
    if args.check == "machine" and (args.rounds < 1 or (args.only and args.write)):
        options.error("--rounds must be at least 1, and --write needs all the layouts")
    torch.set_num_threads(1)
    table = machine.table(args.clock, args.rounds, args.only) if args.check == "machine" else published.table(args.file)
    print(table)
    if args.write:
        PAGE.write_text(with_table(PAGE.read_text("utf-8"), args.check, table), "utf-8")


if __name__ == "__main__":
    main()
