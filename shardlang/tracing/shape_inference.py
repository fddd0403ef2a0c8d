"""Finds an op's shapes, aliasing and gradient flow by running it once, on meta tensors if it can be."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.nodes import map_args
from shardlang.rules.factoring import Local, Operand, Result, named
from shardlang.rules.table import SHAPED_BY_TRIAL, aten, look_up
from shardlang.tracing.tracer import needs_data

_META = torch.device("meta")
_DATA_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BLAMES_META = re.compile(r"\bmeta\b")


@attrs.frozen
class Inferred:
    results: tuple[Result, ...]
    returned: Any
    """What the op returns, with a `Result` for each tensor."""


class _Spy(compat.DispatchMode):
    """Lists the ops that a call runs, composite ones as well as their parts."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append(op)
        if compat.is_composite(op):
            with self:
                return compat.decompose(op, *args, **(kwargs or {}))
        return op(*args, **(kwargs or {}))


def name_of(op: Any) -> str:
    return compat.op_name(op) if isinstance(op, compat.OpOverload) else op.__name__


def infer(op: Any, given: Local, operands: Sequence[Operand]) -> Inferred:
    # An enclosing checkpoint counts the tensors that are saved, and must not count these.
    with compat.plain_eager(), torch.autograd.graph.saved_tensors_hooks(_drop, _drop):
        tensors = _stand_ins(given, operands)
        versions = [compat.version(tensor) for tensor in tensors]
        try:
            returned = _run(given, tensors)
        except Exception as error:
            if all(t.is_meta for t in tensors) and (refusal := _refusal(op, given, operands, error)):
                raise refusal from None
            raise
        if versions != [compat.version(tensor) for tensor in tensors]:
            raise refuse(f"{name_of(op)} writes into an argument.", "Make it return a new tensor instead.")
        device = _device(given, operands)
        described = map_args(
            lambda out: _describe(out, device, tensors, operands) if isinstance(out, torch.Tensor) else out,
            tuple(returned) if isinstance(returned, tuple) else returned,
        )
    flat = described if isinstance(described, tuple | list) else [described]
    if any(isinstance(entry, tuple | list) and any(isinstance(e, Result) for e in entry) for entry in flat):
        raise refuse(f"{name_of(op)} returns nested lists of tensors, which cannot be traced.")
    return Inferred(tuple(entry for entry in flat if isinstance(entry, Result)), described)


def _refusal(op: Any, given: Local, operands: Sequence[Operand], error: Exception) -> ShardTypeError | None:
    """What to say of a failure on meta tensors, unless it is one that a real device would have too."""
    if any(_DATA_TAGS & set(inner.tags) for inner in inner_ops(given, operands)[-1:]):
        return needs_data(name_of(op))
    if isinstance(error, NotImplementedError):
        return refuse(f"{name_of(op)} cannot be traced: {error}")
    return needs_data(name_of(op)) if _BLAMES_META.search(str(error)) else None


def inner_ops(given: Local, operands: Sequence[Operand]) -> list[Any]:
    """The ops that a call runs, composite ones too, up to any that fails."""
    spy = _Spy()
    with compat.plain_eager():
        tensors = _stand_ins(given, [attrs.evolve(operand, requires_grad=False) for operand in operands])
        with compat.below_autograd(), spy:
            try:
                _run(given, tensors)
            except Exception:
                return spy.ops
    return spy.ops


def _drop(_: Any) -> Any:
    return None


def _stand_ins(given: Local, operands: Sequence[Operand]) -> list[torch.Tensor]:
    trial = look_up(SHAPED_BY_TRIAL, given.target)
    real = trial and trial(named(given.target, given.args, given.kwargs))
    return [_with_values(operand) if real else _on_meta(operand) for operand in operands]


def _on_meta(operand: Operand) -> torch.Tensor:
    tensor = torch.empty_strided(operand.shape, operand.stride, dtype=operand.dtype, device=_META)
    return tensor.requires_grad_(operand.requires_grad)


def _with_values(operand: Operand) -> torch.Tensor:
    """A real tensor that suits most ops: its floats are positive and of full rank, and its integers are 1."""
    values = torch.ones(operand.shape, device="cpu")
    if operand.dtype.is_floating_point or operand.dtype.is_complex:
        values += torch.rand(operand.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    tensor = torch.empty_like(_on_meta(operand), device=operand.device).copy_(values)
    return tensor.requires_grad_(operand.requires_grad)


def _run(given: Local, tensors: Sequence[torch.Tensor]) -> Any:
    def fill(arg: Any) -> Any:
        return tensors[arg.index] if isinstance(arg, Operand) else _META if isinstance(arg, torch.device) else arg

    kwargs = {name: map_args(fill, arg) for name, arg in given.kwargs.items() if name != "pin_memory"}
    target = given.target
    if isinstance(target, compat.OpOverload):
        if not tensors and any(p.name == "device" for p in compat.schema(target).arguments):
            kwargs["device"] = _META
        # Strides on the meta device are not always the real kernel's, and each rank reshapes anyway.
        target = aten.reshape.default if target is aten.view.default else target
    # A trial on real tensors must leave the generators as they were.
    gpus, real = {t.device for t in tensors if t.is_cuda}, not all(t.is_meta for t in tensors)
    with torch.random.fork_rng(list(gpus)) if real else contextlib.nullcontext():
        return target(*map_args(fill, given.args), **kwargs)


def _device(given: Local, operands: Sequence[Operand]) -> torch.device:
    for arg in (*given.args, *given.kwargs.values()):
        if isinstance(arg, torch.device):
            return torch.empty(0, device=arg).device
    if given.target in (aten.type_as.default, aten.to.other):
        return operands[1].device
    # A scalar or an index on the CPU may join tensors on any device.
    devices = [operand.device for operand in operands] or [torch.device("cpu")]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def _describe(
    out: torch.Tensor, device: torch.device, tensors: Sequence[torch.Tensor], operands: Sequence[Operand]
) -> Result:
    if out.layout != torch.strided or out.is_nested or out.is_quantized:
        raise refuse("Sparse, nested and quantised tensors cannot be traced.")
    shared = (i for i, t in enumerate(tensors) if compat.same_storage(t, out) and operands[i].device == device)
    view_of = next(shared, None)
    unchanged = view_of is not None and out is tensors[view_of]
    return Result(tuple(out.shape), out.stride(), out.dtype, device, _reaches(out, tensors), view_of, unchanged)


def _reaches(out: torch.Tensor, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    reached, seen, todo = {id(out)}, set(), [out.grad_fn]
    while todo:
        node: Any = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            todo.extend(child for child, _ in node.next_functions)
    return tuple(i for i, tensor in enumerate(tensors) if tensor.requires_grad and id(tensor) in reached)
