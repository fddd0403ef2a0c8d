"""Shape inference: finds the shapes, aliasing and gradient flow of an op's results, by probing it on meta tensors."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph import probing
from shardlang.graph.nodes import map_args
from shardlang.rules.factoring import Local, Operand, Result, named
from shardlang.rules.table import META_KERNELS, NEEDS_VALUES, aten, look_up, ops_named
from shardlang.tracing.tracer import needs_data

_DATA_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BLAMES_META = re.compile(r"\bmeta\b")
_ON_ONE_DEVICE = ops_named(
    "linear matmul mm bmm addmm baddbmm einsum cat stack embedding gather scatter layer_norm rms_norm "
    "conv1d conv2d conv3d scaled_dot_product_attention cross_entropy_loss nll_loss_nd mse_loss"
)
"""Like pointwise ops, these take only scalars from the CPU. Some other ops also take indices or lengths from it."""


@attrs.frozen
class Inferred:
    results: tuple[Result, ...]
    returned: Any
    """What the op returns, with a `Result` for each tensor."""


def name_of(op: Any) -> str:
    return compat.op_name(op) if isinstance(op, compat.OpOverload) else op.__name__


def infer(op: Any, given: Local, operands: Sequence[Operand]) -> Inferred:
    _check_devices(op, operands)
    with _examples(given, operands) as tensors:
        versions = [compat.version(tensor) for tensor in tensors]
        try:
            returned = run_on(given, tensors)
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


def _check_devices(op: Any, operands: Sequence[Operand]) -> None:
    """Meta tensors hide a mix of devices, which would otherwise fail after the collectives before it had run."""
    devices = {operand.device for operand in operands if operand.ndim or operand.device.type != "cpu"}
    if len(devices) < 2 or not isinstance(op, compat.OpOverload):
        return
    if torch.Tag.pointwise in op.tags or op.overloadpacket in _ON_ONE_DEVICE:
        what = f"{name_of(op)} needs its tensors on one device, but gets {' and '.join(sorted(map(str, devices)))}."
        raise refuse(what, "Pass device=x.device where a tensor is made, or move it with .to(x.device).")


def _refusal(op: Any, given: Local, operands: Sequence[Operand], error: Exception) -> ShardTypeError | None:
    """What to say of a failure on meta tensors, unless it is one that a real device would have too."""
    if any(_DATA_TAGS & set(inner.tags) for inner in inner_ops(given, operands)[-1:]):
        return needs_data(name_of(op))
    if isinstance(error, NotImplementedError):
        return refuse(f"{name_of(op)} cannot be traced: {error}")
    return needs_data(name_of(op)) if _BLAMES_META.search(str(error)) else None


def inner_ops(given: Local, operands: Sequence[Operand]) -> list[Any]:
    """The ops that a call runs, composite ones too, up to any that fails."""
    with _examples(given, [attrs.evolve(operand, requires_grad=False) for operand in operands]) as tensors:
        return probing.dispatched_ops(lambda: run_on(given, tensors))


@contextlib.contextmanager
def _examples(given: Local, operands: Sequence[Operand]) -> Iterator[list[torch.Tensor]]:
    """Yields a tensor for each operand, in a context that isolates the probe."""
    condition = look_up(NEEDS_VALUES, given.target)
    real = condition and condition(named(given.target, given.args, given.kwargs))
    with probing.isolated([operand.device for operand in operands] if real else (), pack=lambda _: None):
        tensors = [probing.meta_tensor(operand.shape, operand.dtype, operand.stride) for operand in operands]
        if real:
            tensors = [probing.random_like(tensor, operand.device) for tensor, operand in zip(tensors, operands)]
        yield [tensor.requires_grad_(operand.requires_grad) for tensor, operand in zip(tensors, operands)]


def run_on(given: Local, tensors: Sequence[torch.Tensor]) -> Any:
    """Makes the call with `tensors` in place of its operands."""
    target, kwargs = given.target, {name: arg for name, arg in given.kwargs.items() if name != "pin_memory"}
    if isinstance(target, compat.OpOverload):
        if not tensors and any(p.name == "device" for p in compat.schema(target).arguments):
            kwargs["device"] = probing.META
        # Strides on the meta device are not always the real kernel's, and each rank reshapes anyway.
        target = aten.reshape.default if target is aten.view.default else target
        choose = look_up(META_KERNELS, given.target)
        if choose and (meta_kernel := choose(named(given.target, given.args, kwargs))):
            target = lambda *args, **kwargs: meta_kernel(named(given.target, args, kwargs))  # noqa: E731
    return probing.call(target, given.args, kwargs, lambda arg: tensors[arg.index] if isinstance(arg, Operand) else arg)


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
    view_of = probing.aliased_input(out, [t if o.device == device else None for t, o in zip(tensors, operands)])
    unchanged = view_of is not None and out is tensors[view_of]
    reaches = probing.differentiated_inputs(out, tensors)
    return Result(tuple(out.shape), out.stride(), out.dtype, device, reaches, view_of, unchanged)
