"""Measures `sl.search`, and prints a table of docs/planner.md."""

import argparse
import pathlib

import torch

from tests.planner import checks
from tests.simulation.__main__ import with_table

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "planner.md"


def main():
    options = argparse.ArgumentParser(description=__doc__)
    commands = options.add_subparsers(dest="check", required=True)
    for check in (checks.times, checks.errors, checks.published, checks.measured):
        command = commands.add_parser(check.__name__, help=check.__doc__)
        command.add_argument("--write", action="store_true", help=f"also put the table into docs/{PAGE.name}")
        if check is checks.published:
            command.add_argument("file", type=pathlib.Path, help="a CSV file with a row for each run")
    args = options.parse_args()
    if args.check == "published" and not args.file.is_file():
        options.error(f"{args.file} is not a file")
    torch.set_num_threads(1)
    table = checks.published(args.file) if args.check == "published" else getattr(checks, args.check)()
    print(table)
    if args.write:
        PAGE.write_text(with_table(PAGE.read_text("utf-8"), args.check, table), "utf-8")


if __name__ == "__main__":
    main()
