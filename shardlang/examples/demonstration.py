"""Runs an example on a mesh of one axis, prints its plan, and compares it with plain PyTorch on one device."""

from collections.abc import Callable
from typing import Any

import torch

import shardlang as sl
from shardlang.examples import launch, options


def command_line_mesh(name: str, axis: str, description: str | None) -> sl.Mesh:
    """Parses the command line, and returns a mesh of all processes under torchrun, or else of simulated ranks."""
    parser = options.command(name, description)
    parser.add_argument("--ranks", type=options.count, default=4, help="simulated ranks, without torchrun (default: 4)")
    ranks = parser.parse_args().ranks
    try:
        return sl.Mesh.distributed({axis: -1}) if launch.under_torchrun() else sl.Mesh.simulated({axis: ranks})
    except sl.ShardTypeError as error:
        parser.error(str(error).splitlines()[0])


def random_tensors(mesh: sl.Mesh, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    """Random tensors that require a gradient, and are the same in every process."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator, dtype=torch.float64) / shape[-1] ** 0.5 for shape in shapes]
    return [tensor.to(mesh.device).requires_grad_() for tensor in drawn]


def demonstrate(fn: Any, reference: Callable[..., torch.Tensor], mesh: sl.Mesh, *args: Any) -> None:
    """Raises unless `fn` on the mesh has the values and gradients of `reference`."""
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor)]
    with mesh:
        plan, result = fn.plan(*args), fn(*args).full()
    got, expected = ([y, *torch.autograd.grad(y.sin().sum(), leaves)] for y in (result, reference(*args)))
    compare(mesh, plan, got, expected)


def compare(mesh: sl.Mesh, plan: sl.Plan, got: list[Any], expected: list[Any]) -> None:
    """Prints the plan and the largest error, or raises if that is more than rounding."""
    torch.testing.assert_close(got, expected)
    error = max((a - b).abs().max().item() for a, b in zip(got, expected))
    launch.say(mesh, f"{plan}\n\nValues and gradients differ from one device's by at most {error:.1e}.")
