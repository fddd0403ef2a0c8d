"""Traces the ops whose results' shapes, or whose Python results, depend on values: each reads what it needs first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph import probing
from shardlang.graph.nodes import Effect, Op, Ref, Value, map_args
from shardlang.language.layout import Layout
from shardlang.rules.factoring import Args, named
from shardlang.rules.indexing import MASKS
from shardlang.rules.table import aten, look_up
from shardlang.tracing.builder import Trace
from shardlang.tracing.constants import tensors_in, with_leaves
from shardlang.tracing.data_dependent.reads import reading_allowed, sizes_of
from shardlang.tracing.data_dependent.selections import Selections
from shardlang.tracing.effects import add_effect
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer

Handler = Callable[[Trace, Args], Any]
_HANDLERS: dict[Any, Handler] = {}
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
ASSERTIONS = {aten._is_all_true.default, aten._assert_async.default, aten._assert_async.msg}
"""The ops behind PyTorch's assertions on tensors."""
_DESCRIPTION = 64
"""How many integers describe the results of an op that has no handler."""


def trace_by_reading(trace: Trace, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces an op that meta tensors cannot run. Returns `NotImplemented` if reading does not help either."""
    args, kwargs = with_leaves(lambda arg: lift(trace, arg) if isinstance(arg, torch.Tensor) else arg, args, kwargs)
    with reading_allowed(trace):
        handler = look_up(_HANDLERS, op)
        if handler and (returned := handler(trace, named(op, args, kwargs))) is not NotImplemented:
            return returned
        if compat.is_composite(op):
            try:
                return compat.decompose(op, *args, **kwargs)
            except RuntimeError as error:
                if not compat.is_data_access_error(error):
                    raise
        return _with_shapes_read(trace, op, args, kwargs)


def _handles(*ops: Any) -> Callable[[Handler], Handler]:
    def add(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return add


def _size(trace: Trace, count: Any, what: str, assumed: int | None = None) -> int:
    return sizes_of(trace, count.value, what, assumed)[0]


def _whole(trace: Trace, x: Tracer, name: str, shared: Sequence[str] = ()) -> Any:
    """`x` with no axis split or pending. Along the `shared` axes it meets pieces, so its gradient is their sum."""
    layout = x.sharding.with_kind(x.sharding.axes("SPRA"), "I")
    layout = layout.with_kind([axis for axis in shared if layout.kind(axis) != "V"], "R")
    changed = x.sharding.differing(layout)
    reason = f"{name} reads it: {x.sharding.type_on(changed)} to {layout.type_on(changed)}"
    return Tracer.of(
        trace, trace.convert(x.value, layout, reason, f'Pass sl.reshard(..., "{layout.type_on(changed)}").')
    )


@_handles(aten.item, aten._local_scalar_dense)
def _item(trace: Trace, a: Args) -> Any:
    return a.self.item()


@_handles(aten.is_nonzero)
def _is_nonzero(trace: Trace, a: Args) -> bool:
    return bool(a.self)


@_handles(aten.equal.default)
def _equal(trace: Trace, a: Args) -> bool:
    return a.self.shape == a.other.shape and (a.self == a.other).all().read(bool, "torch.equal")


@_handles(aten.allclose.default)
def _allclose(trace: Trace, a: Args) -> bool:
    close: Any = torch.isclose(a.self, a.other, a.rtol, a.atol, a.equal_nan).all()
    return close.read(bool, "torch.allclose")


@_handles(aten.nonzero.default)
def _nonzero(trace: Trace, a: Args) -> Any:
    return _positions(trace, a.self, "nonzero")


def _positions(trace: Trace, x: Any, what: str) -> Any:
    counts, mask = trace.reads.counts, _whole(trace, x if x.dtype == torch.bool else x != 0, what)
    if x.value not in counts:
        counts[x.value] = _size(trace, mask.sum(), what, assumed=mask.numel())
    return torch.nonzero_static(mask, size=counts[x.value])


@_handles(aten.index.Tensor)
def _index(trace: Trace, a: Args) -> Any:
    x, indices = a.self, list[Any]()
    for index in a.indices:
        if index is None or index.dtype not in MASKS:
            indices.append(index)
            continue
        dim = len(indices)
        if index.shape != x.shape[dim : dim + index.ndim]:
            shapes = f"{list(index.shape)} does not match the shape of the indexed tensor {list(x.shape)}"
            raise IndexError(f"The shape of the mask {shapes} from dimension {dim} on")
        if sum(other is not None for other in a.indices) == 1:
            trace.selections = trace.selections or Selections(trace)
            if (rows := trace.selections.select(x, dim, index.to(x.device, torch.bool))) is not NotImplemented:
                return rows
        indices += _positions(trace, index, "Indexing by a mask").unbind(1)
    return aten.index.Tensor(x, indices)


@_handles(aten.masked_select.default)
def _masked_select(trace: Trace, a: Args) -> Any:
    if a.mask.dtype != torch.bool:
        return NotImplemented
    x, mask = (a.self, a.mask) if a.self.shape == a.mask.shape else torch.broadcast_tensors(a.self, a.mask)
    return aten.index.Tensor(x, [mask]) if x.ndim else aten.index.Tensor(x[None], [mask[None]])


@_handles(aten.bincount.default)
def _bincount(trace: Trace, a: Args) -> Any:
    """Each rank counts its own elements, and the counts are summed."""
    x, weights, too_large = a.self, a.weights, 2**62
    valid = x.ndim == 1 and not x.is_floating_point() and x.dtype != torch.bool and a.minlength >= 0
    if not valid or not x.numel() or (weights is not None and weights.shape != x.shape):
        return NotImplemented
    x = x.long()
    length = (x.masked_fill(x < 0, too_large).amax() + 1).clamp_min(a.minlength)
    if (bins := _size(trace, length, "bincount", assumed=a.minlength or None)) > too_large:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    weights = torch.ones_like(x) if weights is None else weights if weights.dtype == torch.float32 else weights.double()
    return torch.zeros(bins, dtype=weights.dtype, device=x.device).index_add(0, x, weights)


@_handles(aten.repeat_interleave.Tensor)
def _repeat_interleave(trace: Trace, a: Args) -> Any:
    repeats = _whole(trace, a.repeats, "repeat_interleave")
    if (total := _size(trace, torch.where((repeats < 0).any(), -1, repeats.sum()), "repeat_interleave")) < 0:
        raise RuntimeError("repeats can not be negative")
    return aten.repeat_interleave.Tensor(repeats, output_size=total)


@_handles(aten.tensor_split.tensor_indices_or_sections)
def _tensor_split(trace: Trace, a: Args) -> Any:
    return torch.tensor_split(a.self, a.tensor_indices_or_sections.read(torch.Tensor.tolist, "tensor_split"), a.dim)


@_handles(aten.one_hot.default)
def _one_hot(trace: Trace, a: Args) -> Any:
    if a.num_classes != -1 or not a.self.numel():
        return NotImplemented
    return aten.one_hot.default(a.self, _size(trace, a.self.amax() + 1, "one_hot"))


@attrs.frozen
class _Kernel:
    """Runs an op out of the sight of passes and compilers, which would try it on tensors without data."""

    op: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)


@attrs.frozen
class _Describe(_Kernel):
    """Runs an op to describe its results: for each its dtype, whether it has a gradient, and its shape.

    Only sizes are above 1, and so only they can become symbols.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        def leaf(arg: Any) -> Any:
            is_tensor = isinstance(arg, torch.Tensor)
            return arg.detach().requires_grad_(arg.is_floating_point() or arg.is_complex()) if is_tensor else arg

        with probing.isolated():
            args, kwargs = with_leaves(leaf, args, kwargs)
            results, operands = tensors_in(self.op(*args, **kwargs)), tensors_in(args, kwargs)
        numbers = [n for x in results for n in (-1 - _DTYPES.index(x.dtype), x.requires_grad, -x.ndim, *x.shape)]
        aliases = any(probing.aliased_input(x, operands) is not None for x in results if x.numel())
        if aliases or len(numbers) > _DESCRIPTION or any(x.layout != torch.strided for x in results):
            numbers = []
        return torch.tensor([*numbers, *[0] * (_DESCRIPTION - len(numbers))], device="cpu")


def _with_shapes_read(trace: Trace, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces any op on whole operands, by running it twice: once to read the shapes of its results."""
    returns, name = compat.schema(op).returns, compat.op_name(op)
    if torch.Tag.nondeterministic_seeded in op.tags or {str(r.type) for r in returns} != {"Tensor"}:
        return NotImplemented
    given, inputs = tensors_in(args, kwargs), list[Value]()
    varying = trace.mesh.real([axis for x in given for axis in x.sharding.axes("V")])

    def operand(arg: Any) -> Any:
        if not isinstance(arg, Tracer):
            return arg
        inputs.append(_whole(trace, arg, name, varying).value)
        return Ref(len(inputs) - 1)

    def add(target: _Kernel, outputs: Sequence[Value], **fields: Any) -> None:
        flowing = tuple(index for index, value in enumerate(inputs) if value.requires_grad)
        fields |= {"reaches": tuple(flowing * value.requires_grad for value in outputs), "name": name}
        fields |= {"args": refs, "kwargs": tuple(keywords.items()), "source": trace.source, "region": trace.region}
        trace.add(Op(inputs=tuple(inputs), outputs=tuple(outputs), target=target, **fields))

    def layout(ndim: int) -> Layout:
        return Layout.whole(trace.mesh, ndim).with_kind([a for x in given for a in x.sharding.axes("V")], "V")

    refs, keywords = map_args(operand, tuple(args)), {key: map_args(operand, arg) for key, arg in kwargs.items()}
    add(_Describe(op), [description := Value((_DESCRIPTION,), torch.int64, torch.device("cpu"), layout(1), False)])
    numbers = iter(sizes_of(trace, description, name))
    flows, outputs = torch.is_grad_enabled() and any(value.requires_grad for value in inputs), []
    while dtype := -next(numbers, 0):
        has_gradient, shape = bool(next(numbers)), tuple(next(numbers) for _ in range(-next(numbers)))
        outputs.append(Value(shape, _DTYPES[dtype - 1], given[0].device, layout(len(shape)), flows and has_gradient))
    if len(outputs) != len(returns):
        return NotImplemented
    is_split = any(x.sharding.axes("SA") for x in given)
    add(_Kernel(op), outputs, picks=tuple(range(len(outputs))) if len(outputs) > 1 else None, fallback=is_split)
    results = tuple(Tracer.of(trace, value) for value in outputs)
    return results if len(results) > 1 else results[0]


class _AssertAsync(Effect):
    def run(self, holds: torch.Tensor, *message: str) -> None:  # type: ignore[override]
        aten._assert_async(holds, *message)


def trace_assertion(trace: Trace, op: Any, args: Sequence[Any]) -> Any:
    """Traces one of `ASSERTIONS`."""
    x: Any = lift(trace, args[0])
    if op.overloadpacket is aten._is_all_true:
        holds = x.all()
        if trace.reads is not None:
            trace.reads.holding.add(holds.value)
        return holds
    if x.numel() != 1:
        raise RuntimeError("Boolean value of Tensor with no values or more than one value is ambiguous")
    # Its purpose is to keep the host from waiting, so it is no read.
    holds = x.all()
    whole = holds.with_sharding(holds.sharding.with_kind(holds.sharding.axes("SPA"), "I"))
    return add_effect(trace, "assert_async", _AssertAsync(), [whole.value], [Ref(0), *args[1:]])
