"""Checks a GPU machine: the CUDA tests, the benchmarks, and with several GPUs the whole distributed suite."""

import argparse
import subprocess
import sys

import torch


def main():
    argparse.ArgumentParser(prog="python -m tests.cuda", description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and PyTorch finds none. `pytest tests/cuda` runs the same tests on the CPU.")
    gpus = torch.cuda.device_count()
    print(f"{gpus} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    commands = [["pytest", "-rs", "tests/cuda"], ["tests.benchmarks", "--device", "cuda"]]
    if gpus > 1:
        commands.append(["pytest", "-p", "tests.cuda.suite"])
    failed = [command for command in commands if subprocess.run([sys.executable, "-m", *command]).returncode]
    if failed:
        sys.exit("Failed:\n" + "\n".join(f"python -m {' '.join(command)}" for command in failed))


if __name__ == "__main__":
    main()
