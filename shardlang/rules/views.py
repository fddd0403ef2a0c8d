"""Ops that reorder, add, drop or broadcast dimensions, or rearrange elements within some of them."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from shardlang.graph.nodes import map_args
from shardlang.language import limits
from shardlang.language.chunks import Splits
from shardlang.rules.batches import along, packed
from shardlang.rules.factoring import Args, Assignment, Call, Factor, Factoring, Local, dims_of, trailing
from shardlang.rules.table import aten, expansion_for, ops_named, rule, rule_for, stand_in_for

_ROW_MAJOR = torch.contiguous_format

rule(aten.view_as_real, "... -> ... _")


@rule_for(aten.tril, aten.triu)
def triangle(call: Call) -> Factoring:
    def by_mask(a: Args) -> Any:
        rows, columns = (torch.arange(n, device=a.self.device) for n in a.self.shape[-2:])
        edge = rows[:, None] + a.diagonal
        return a.self.masked_fill(columns > edge if call.op.overloadpacket is aten.tril else columns < edge, 0)

    return along(call, [], linear=[call.x], when_split=[(range(call.x.ndim)[-2:], by_mask)])


def _moved(call: Call, result: list[Any], **options: Any) -> Factoring:
    """The rule for a linear op with one operand, whose dimensions are the factors 0, 1, 2 and so on."""
    return Factoring({call.x: range(call.x.ndim)}, [result], linear=[call.x], **options)


@rule_for(aten.permute)
def permute(call: Call) -> Factoring:
    return _moved(call, [dim % call.x.ndim for dim in call.args.dims])


@rule_for(aten.transpose.int, aten.t)
def transpose(call: Call) -> Factoring:
    order = list(range(call.x.ndim))
    if order:
        a, b = call.get("dim0", 0), call.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
    return _moved(call, order)


@rule_for(aten.unsqueeze)
def unsqueeze(call: Call) -> Factoring:
    result: list[Factor] = list(range(call.x.ndim))
    result.insert(call.args.dim % call.out.ndim, None)
    return _moved(call, result)


@rule_for(aten.squeeze)
def squeeze(call: Call) -> Factoring:
    asked = [] if call.get("dim") == [] else dims_of(call.get("dim"), call.x.ndim)
    gone = [dim for dim in asked if call.x.shape[dim] == 1]
    # A chunk may have size 1 where the whole does not, so each rank is told which dimensions go.
    local = Local(aten.squeeze.dims, (call.x, gone))
    return _moved(call, [d for d in range(call.x.ndim) if d not in gone], whole=gone, local=lambda _: local)


@rule_for(aten.expand)
def expand(call: Call) -> Factoring:
    return Factoring(
        {call.x: trailing(call.x.ndim)},
        [trailing(call.out.ndim)],
        linear=[call.x],
        local=lambda solution: call.replace(size=solution.local_shape(call)),
    )


@expansion_for(aten.expand_as)
def expand_as(a: Args) -> Any:
    return a.self.expand(a.other.shape)


@expansion_for(aten.broadcast_to)
def broadcast_to(a: Args) -> Any:
    return a.self.expand(a.size)


@expansion_for(aten.tile)
def tile(a: Args) -> Any:
    return a.self.repeat([1] * (a.self.ndim - len(a.dims)) + list(a.dims))


@expansion_for(aten.repeat_interleave.self_int)
def repeat_interleave(a: Args) -> Any:
    x, dim = (a.self.flatten(), 0) if a.dim is None else (a.self, a.dim % a.self.ndim)
    sizes = [*x.shape[: dim + 1], a.repeats, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(sizes).clone(memory_format=_ROW_MAJOR).flatten(dim, dim + 1)


@rule_for(aten.flip)
def flip(call: Call) -> Factoring:
    return _moved(call, list(range(call.x.ndim)), whole=dims_of(call.args.dims, call.x.ndim))


@rule_for(aten.roll)
def roll(call: Call) -> Factoring:
    return _moved(call, list(range(call.x.ndim)), whole=dims_of(call.args.dims, call.x.ndim))


@rule_for(aten.repeat)
def repeat(call: Call) -> Factoring:
    """Repeating a split dimension needs no communication: each repetition becomes one more block."""
    dims = trailing(call.out.ndim)

    def arrange(splits: Assignment) -> list[list[Splits]] | None:
        result = []
        for factor, count in zip(dims, call.args.repeats):
            own = splits.get(factor, ())
            if own and count != 1:
                if len(own) > 1 or not 0 < count * len(own[0].blocks) <= limits.BLOCKS:
                    return None
                own = (attrs.evolve(own[0], blocks=own[0].blocks * count),)
            result.append(own)
        return [result]

    single = [factor for factor, n in zip(trailing(call.x.ndim), call.x.shape) if n <= 1]
    return Factoring({call.x: trailing(call.x.ndim)}, [dims], whole=single, linear=[call.x], arrange=arrange)


@rule_for(aten.unfold)
def unfold(call: Call) -> Factoring:
    return _moved(call, [*range(call.x.ndim), None], whole=dims_of(call.args.dimension, call.x.ndim))


def _off_diagonal(call: Call, ndim: int) -> tuple[list[int], list[Factor]]:
    """The two dimensions that hold a diagonal, and the factors of the diagonal itself."""
    plane = dims_of([call.args.dim1, call.args.dim2], ndim)
    return plane, [*(d for d in range(ndim) if d not in plane), None]


@rule_for(aten.diagonal.default)
def diagonal(call: Call) -> Factoring:
    plane, line = _off_diagonal(call, call.x.ndim)
    return _moved(call, line, whole=plane)


@rule_for(aten.diag_embed, aten.diagonal_scatter)
def into_diagonal(call: Call) -> Factoring:
    plane, line = _off_diagonal(call, call.out.ndim)
    dims = range(call.out.ndim)
    return Factoring({call.x: dims, call.operands[-1]: line}, [dims], whole=plane, linear=call.operands)


@rule_for(aten.view.dtype)
def view_as_dtype(call: Call) -> Factoring:
    same_size = call.x.dtype.itemsize == call.out.dtype.itemsize
    dims = list(range(call.x.ndim))
    return Factoring({call.x: dims}, [dims], whole=() if same_size else dims[-1:], local=packed(call))


@rule_for(aten.view_as_complex)
def view_as_complex(call: Call) -> Factoring:
    dims = list(range(call.x.ndim))
    return Factoring({call.x: dims}, [dims[:-1]], whole=dims[-1:], local=packed(call))


def _copy_of_view(name: str) -> None:
    @expansion_for(*ops_named(f"{name}_copy"))
    def view_then_copy(a: Args) -> Any:
        # view_copy accepts shapes that a view could not have, so use reshape.
        op = aten.reshape if name == "view" and hasattr(a, "size") else getattr(aten, name)
        views = op(*(arg for key, arg in vars(a).items() if key != "implicit"))
        return map_args(lambda view: view.clone(memory_format=_ROW_MAJOR), views)


_COPIED = """
    alias detach diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unbind unfold
    unsqueeze view view_as_complex view_as_real
"""
for _name in _COPIED.split():
    _copy_of_view(_name)


def _number(n: Any) -> Any:
    return n.item() if isinstance(n, torch.Tensor) else n


@stand_in_for(torch.Tensor.as_strided, torch.as_strided)
def as_windows(input: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Traces an `as_strided` that slides a window along one dimension, or along two that merge, as an `unfold`.

    The strides must come from `stride()`. Only then is the result the same however the tensor lies in memory.
    """
    if not getattr(input, "strides_were_read", False) or storage_offset is not None or len(size) != len(stride):
        return NotImplemented
    have, wanted = list(zip(input.shape, input.strides)), [(_number(n), _number(s)) for n, s in zip(size, stride)]
    for dim in range(len(wanted) - 1):
        stop = len(have) - (len(wanted) - dim - 2)
        if stop - dim not in (1, 2) or have[:dim] != wanted[:dim] or have[stop:] != wanted[dim + 2 :]:
            continue
        (count, step), (window, unit), (length, inner) = *wanted[dim : dim + 2], have[stop - 1]
        merges = stop - dim == 1 or have[dim][1] == length * inner
        if merges and unit == inner > 0 and step > 0 and step % unit == 0 and count > 0:
            line = input.flatten(dim, stop - 1)
            if (count - 1) * (step // unit) + window <= line.shape[dim]:
                return line.unfold(dim, window, step // unit).narrow(dim, 0, count).movedim(-1, dim + 1)
    return NotImplemented
