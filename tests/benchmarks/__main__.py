"""Run every benchmark, each in a process of its own."""

import subprocess
import sys

from tests.benchmarks import harness


def main():
    args = harness.parse(harness.parser(__doc__))
    widths = ["--widths", "1024", "4096"] if args.device == "cuda" else []
    runs = [
        ["step", *widths],
        ["step", "--sequence-parallel", *widths],
        ["step", "--compile", "--ranks", "fake", "--widths", "64", "256"],
        ["data_parallel", *widths],
        ["hugging_face", *widths],
        ["call"],
        ["boundary"],
        ["simulator"],
        ["planning"],
        ["passes"],
    ]
    failed = []
    for name, *options in runs:
        command = [sys.executable, "-m", f"tests.benchmarks.{name}", *options, *sys.argv[1:]]
        if subprocess.run(command).returncode:
            failed.append(" ".join(command[1:]))
    if failed:
        sys.exit("Failed:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
