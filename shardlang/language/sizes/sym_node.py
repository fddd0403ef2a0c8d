"""Lets PyTorch compute with a `Size`. Its C++ code and its `SymInt` class do all arithmetic by calling a node."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode


def _lifted(function: Callable[..., Any], may_wait: bool = False) -> Any:
    """A method on nodes, from a function of the numbers that they hold. If it `may_wait`, it gives a float."""

    def method(*nodes: SizeNode) -> SizeNode:
        if may_wait and any(node.constant is None for node in nodes):
            return _LaterFloat(lambda: function(*[node.value for node in nodes]))
        result = function(*[node.value for node in nodes])
        return result.node if isinstance(result, torch.SymInt) else SizeNode(result)

    return method


def _reading(convert: Callable[[Any], Any]) -> Any:
    return lambda self, *place: convert(self.value)


def _on_layout(test: Callable[[list[Any], list[Any]], bool]) -> Any:
    def method(self: SizeNode, sizes: Sequence[SizeNode], strides: Sequence[SizeNode]) -> SizeNode:
        return SizeNode(test([node.value for node in sizes], [node.value for node in strides]))

    return method


def _is_dense_in(order: Sequence[int], sizes: list[Any], strides: list[Any]) -> bool:
    """Whether the elements fill their memory, with the dimensions in `order` from the innermost outwards."""
    step = 1
    for dim in order:
        if sizes[dim] != 1 and strides[dim] != step:
            return False
        step *= sizes[dim]
    return True


def _is_contiguous(sizes: list[Any], strides: list[Any]) -> bool:
    return 0 in sizes or _is_dense_in(range(len(sizes))[::-1], sizes, strides)


def _is_dense(sizes: list[Any], strides: list[Any]) -> bool:
    return _is_dense_in(sorted((d for d, n in enumerate(sizes) if n > 1), key=strides.__getitem__), sizes, strides)


def _channels_last(ndim: int) -> list[int]:
    return [1, *range(ndim - 1, 1, -1), 0]


def _is_channels_last(ndim: int) -> Any:
    return _on_layout(lambda sizes, strides: len(sizes) == ndim and _is_dense_in(_channels_last(ndim), sizes, strides))


def _suggests_channels_last(ndim: int) -> Any:
    def test(sizes: list[Any], strides: list[Any]) -> bool:
        if len(sizes) != ndim or strides[1] == 0:
            return False
        least = strides[1]
        for dim in _channels_last(ndim):
            # Strides that fit both formats count as contiguous.
            if sizes[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
                return False
            least = strides[dim] * sizes[dim]
        return True

    return _on_layout(test)


class SizeNode(SymNode):
    """Holds a `Size`, or a plain number. A comparison is decided at once, so a `bool` is always plain.

    It lacks what would let PyTorch read a size without a guard, such as `hint` and `expr`. Code that asks for those
    fails, and its caller then pins the sizes.
    """

    shape_env = None

    def __init__(self, value: Any) -> None:
        self.value = value
        self.pytype = value.__class__
        self.constant = None if isinstance(value, torch.SymInt) else value

    add, sub, mul = _lifted(operator.add), _lifted(operator.sub), _lifted(operator.mul)
    int_floordiv, mod = _lifted(operator.floordiv), _lifted(operator.mod)
    int_truediv = float_truediv = _lifted(operator.truediv, may_wait=True)
    float_pow = pow_by_natural = _lifted(pow)
    eq, ne = _lifted(operator.eq), _lifted(operator.ne)
    lt, le, gt, ge = _lifted(operator.lt), _lifted(operator.le), _lifted(operator.gt), _lifted(operator.ge)
    sym_min, sym_max = _lifted(min), _lifted(max)
    and_, or_, sym_not = _lifted(operator.and_), _lifted(operator.or_), _lifted(operator.not_)
    sym_ite = _lifted(lambda condition, a, b: a if condition else b)
    neg, pos, abs = _lifted(operator.neg), _lifted(operator.pos), _lifted(operator.abs)
    floor, ceil, trunc, sym_float = (
        _lifted(math.floor),
        _lifted(math.ceil),
        _lifted(math.trunc),
        _lifted(float, may_wait=True),
    )

    guard_int, guard_float = _reading(int), _reading(float)
    guard_bool = expect_true = guard_or_false = guard_or_true = _reading(bool)
    guard_size_oblivious = statically_known_true = _reading(bool)

    is_contiguous, is_non_overlapping_and_dense = _on_layout(_is_contiguous), _on_layout(_is_dense)
    is_channels_last_contiguous_2d, is_channels_last_contiguous_3d = _is_channels_last(4), _is_channels_last(5)
    is_channels_last_strides_2d, is_channels_last_strides_3d = _suggests_channels_last(4), _suggests_channels_last(5)

    def wrap_int(self, num: Any) -> SizeNode:
        return num.node if isinstance(num, torch.SymInt) else SizeNode(num)

    wrap_float = wrap_bool = wrap_int

    def sym_sum(self, args: Sequence[Any]) -> SizeNode:
        return self.wrap_int(sum(node.value for node in args))

    def maybe_as_int(self) -> int | None:
        return self.constant if self.pytype is int else None  # type: ignore[return-value]

    def has_hint(self) -> bool:
        return True

    def is_symbolic(self) -> bool:
        """Whether PyTorch should search it for SymPy symbols."""
        return False

    def is_nested_int(self) -> bool:
        return False

    def __repr__(self) -> Any:
        return getattr(self.value, "text", None) or repr(self.value)

    def str(self) -> Any:
        return repr(self.value)


class _LaterFloat(SizeNode):
    """A float that follows from sizes, and pins them only if it is read. The meta kernel of `mean` never reads its."""

    pytype, constant = float, None

    def __init__(self, compute: Callable[[], float]) -> None:
        self._compute = compute

    @property
    def value(self) -> float:  # type: ignore[override]
        return self._compute()
