"""Checks the CUDA code, on a GPU machine or on a stand-in for one.

On a GPU machine it runs the CUDA tests, the benchmarks, and with several GPUs every test of real ranks. Given
arguments for pytest, it runs only those tests, with their tensors on the GPU.
"""

import argparse
import subprocess
import sys

import torch

from tests.cuda.stand_in.build import library

ON_GPUS = ["pytest", "-p", "tests.cuda.suite"]


def commands_for_gpus(selection):
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and PyTorch finds none. Pass --stand-in to run on a stand-in.")
    gpus = torch.cuda.device_count()
    print(f"{gpus} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    if selection:
        return [[*ON_GPUS, *selection]]
    commands = [["pytest", "-rs", "tests/cuda"], ["tests.benchmarks", "--device", "cuda"]]
    return commands + [[*ON_GPUS, "-m", "real_ranks"]] * (gpus > 1)


def commands_for_the_stand_in(selection):
    print(f"A stand-in for CUDA, not a GPU: {library()}", flush=True)
    names_files = any(argument.startswith("tests") or ".py" in argument for argument in selection)
    default = [] if names_files else ["-m", "cuda or real_ranks"]
    return [[*ON_GPUS, "-p", "tests.cuda.stand_in.installed", *default, *selection]]


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.cuda",
        usage="%(prog)s [--stand-in] [pytest arguments]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--stand-in", action="store_true", help="use `cuda` tensors in host memory; needs a C++ compiler"
    )
    options, selection = parser.parse_known_args()
    commands = (commands_for_the_stand_in if options.stand_in else commands_for_gpus)(selection)
    failed = [command for command in commands if subprocess.run([sys.executable, "-m", *command]).returncode]
    if failed:
        sys.exit("Failed:\n" + "\n".join(f"python -m {' '.join(command)}" for command in failed))


if __name__ == "__main__":
    main()
