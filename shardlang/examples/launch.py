"""What differs between a run on simulated ranks and one under torchrun."""

import os
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

import shardlang as sl


def under_torchrun() -> bool:
    """Whether this process is one rank of several that a launcher started."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def describe(mesh: sl.Mesh) -> str:
    """Such as "real ranks (dp=2, tp=2)"."""
    shape = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    return f"{'real' if under_torchrun() else 'simulated'} ranks ({shape})"


def say(mesh: sl.Mesh, message: str) -> None:
    """Print from one process only."""
    if mesh.rank == 0:
        tqdm.write(message)


def progress(mesh: sl.Mesh, steps: Iterable[Any], **options: Any) -> Iterable[Any]:
    """`steps`, with a bar that one process draws, and only on a terminal."""
    return tqdm(steps, unit="step", leave=False, disable=None if mesh.rank == 0 else True, **options)


def finish() -> None:
    """Close the process group, if there is one."""
    if dist.is_initialized():
        dist.destroy_process_group()
