"""Probes an op: runs it on example tensors, to find out what its schema does not say.

Shape inference, alias analysis, the tracing of custom ops and the choice of Python bindings all do so through this
module. The example tensors are meta tensors, which have no memory, unless the op cannot run on those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.graph.nodes import map_args

META = torch.device("meta")


def meta_tensor(shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None = None) -> torch.Tensor:
    """A meta tensor, which is contiguous unless `stride` is given."""
    if stride is None:
        return torch.empty(shape, dtype=dtype, device=META)
    return torch.empty_strided(shape, stride, dtype=dtype, device=META)


def constant_like(meta: torch.Tensor, device: torch.device, fill: int) -> torch.Tensor:
    """A real tensor whose floats and booleans are `fill`. Its integers are 0, which is always a valid index."""
    tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)
    return tensor.fill_(fill if tensor.is_floating_point() or tensor.dtype == torch.bool else 0)


def random_like(meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A real tensor that suits most ops: its floats are positive and of full rank, and its integers are 1."""
    values = torch.ones(meta.shape, device="cpu")
    if meta.dtype.is_floating_point or meta.dtype.is_complex:
        values += torch.rand(meta.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.empty_like(meta, device=device).copy_(values)


@contextlib.contextmanager
def isolated(draws_on: Iterable[torch.device] = (), pack: Callable[..., Any] = torch.Tensor.detach) -> Iterator[None]:
    """Plain eager PyTorch, in which a probe leaves no mark on the program around it.

    The generators of the devices in `draws_on` are put back afterwards, and with any of them the CPU's. Tensors that
    autograd saves go to `pack`, and not to an enclosing checkpoint, which counts the ones it gets.
    """
    devices = set(draws_on)
    gpus = [device for device in devices if device.type == "cuda"]
    with (
        compat.plain_eager(),
        torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed),
        torch.random.fork_rng(gpus) if devices else contextlib.nullcontext(),
    ):
        yield


def call(target: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], example: Callable[[Any], Any]) -> Any:
    """Calls `target` with `example(leaf)` for each leaf of its arguments, and the meta device for each device."""

    def fill(leaf: Any) -> Any:
        return META if isinstance(leaf, torch.device) else example(leaf)

    return target(*map_args(fill, args), **{name: map_args(fill, arg) for name, arg in kwargs.items()})


def aliased_input(output: torch.Tensor, inputs: Sequence[torch.Tensor | None]) -> int | None:
    """The index of the first input whose memory `output` shares."""
    return next((i for i, x in enumerate(inputs) if x is not None and compat.same_storage(x, output)), None)


def differentiated_inputs(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The indices of the inputs to which the gradient of `output` flows."""
    reached, seen, todo = {id(output)}, set(), [output.grad_fn]
    while todo:
        node: Any = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            todo.extend(child for child, _ in node.next_functions)
    return tuple(i for i, x in enumerate(inputs) if x.requires_grad and id(x) in reached)


class _Recorder(compat.DispatchMode):
    def __init__(self, runs: bool) -> None:
        super().__init__()
        self.runs = runs
        self.calls: list[tuple[Any, Any, dict[str, Any]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((op, args, kwargs := kwargs or {}))
        if not self.runs:
            raise RuntimeError(f"{op} was reached")
        if compat.is_composite(op):
            with self:
                return compat.decompose(op, *args, **kwargs)
        return op(*args, **kwargs)

    def record(self, function: Callable[[], Any]) -> list[tuple[Any, Any, dict[str, Any]]]:
        with contextlib.suppress(Exception), compat.below_autograd(), self:
            function()
        return self.calls


def dispatched_ops(function: Callable[[], Any]) -> list[Any]:
    """The ops that `function` runs, composite ones as well as their parts, up to any that fails."""
    return [op for op, _, _ in _Recorder(runs=True).record(function)]


def first_dispatch(function: Callable[[], Any]) -> tuple[Any, Any, dict[str, Any]] | None:
    """The first op that `function` calls, with its arguments. The op does not run."""
    return next(iter(_Recorder(runs=False).record(function)), None)
