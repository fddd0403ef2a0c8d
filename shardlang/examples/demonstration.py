"""Runs an example on a mesh of one axis, prints its plan, and holds it to plain PyTorch on one device."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import shardlang as sl
from shardlang.examples import options


def command_line_mesh(axis: str, description: str | None) -> sl.Mesh:
    """Every process under torchrun, else simulated ranks."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=options.count, default=4, help="simulated ranks, without torchrun (default: 4)")
    ranks = parser.parse_args().ranks
    return sl.Mesh.distributed({axis: -1}) if options.under_torchrun() else sl.Mesh.simulated({axis: ranks})


def random_tensors(mesh: sl.Mesh, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    """Leaves that are the same in every process."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator, dtype=torch.float64) / shape[-1] ** 0.5 for shape in shapes]
    return [tensor.to(mesh.device).requires_grad_() for tensor in drawn]


def demonstrate(fn: Any, reference: Callable[..., torch.Tensor], mesh: sl.Mesh, *args: Any) -> None:
    """Raises unless `fn` on the mesh has the values and gradients of `reference`."""
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor)]
    with mesh:
        plan, result = fn.plan(*args), fn(*args).full()
    got, expected = ([y, *torch.autograd.grad(y.sin().sum(), leaves)] for y in (result, reference(*args)))
    torch.testing.assert_close(got, expected)
    if not dist.is_initialized() or dist.get_rank() == 0:
        error = max((a - b).abs().max().item() for a, b in zip(got, expected))
        print(f"{plan}\n\nValues and gradients differ from one device's by at most {error:.1e}.")


def finish() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
