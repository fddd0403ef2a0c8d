"""`Size`, the integer that traced code sees in place of a size that changes between calls."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy
import torch

from shardlang.language.sizes.polynomials import Polynomial
from shardlang.language.sizes.sym_node import SizeNode

_T = TypeVar("_T")
_PYTORCHS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = frozenset([int])


def _binary(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, _PYTORCHS):
            other = other.node.value
        if type(other) is int or type(other) is bool or (type(other) is Size and other.env is self.env):
            return self.env.apply(operation, other, self) if reflected else self.env.apply(operation, self, other)
        return _on_number(operation, reflected)(self, other)

    return method


def _on_number(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """A method that needs the number, and so pins the size."""

    def method(self: Size, *others: Any) -> Any:
        if others and not isinstance(others[0], numbers.Number):
            return NotImplemented
        return operation(*others, int(self)) if reflected else operation(int(self), *others)

    return method


def _comparison(operation: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    on_integers = _binary(operation)

    def method(self: Size, other: Any) -> Any:
        if type(other) is not float:
            return on_integers(self, other)
        if not math.isfinite(other):
            return operation(0, other)
        if other.is_integer():
            return on_integers(self, int(other))
        return operation(1 if self > math.floor(other) else -1, 0)

    return method


class Size(torch.SymInt):
    """An integer that is a polynomial in the symbols of one trace.

    Integer arithmetic gives another `Size`. A comparison gives the `bool` of the traced call, and records a guard.
    Anything else, such as `range(n)`, `n ** 0.5`, `hash(n)` or `str(n)`, pins the size to the traced call's number.
    """

    def __init__(self, env: Any, polynomial: Polynomial, hint: int) -> None:
        """Only a `SizeEnv` makes one."""
        self.env, self.polynomial = env, polynomial
        self.as_traced = hint
        """Its value in the traced call, which is read without a guard. PyTorch must not find it under `hint`."""
        self.node = SizeNode(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        # Code that asks `isinstance(n, int)` must take the branch that it takes on one device.
        return int

    def at(self, values: Any) -> int:
        """Its value when the symbols have `values`."""
        return self.env.evaluate(self.env.resolve(self.polynomial), values)

    @property
    def text(self) -> str:
        """The expression, such as `s0 + 1`."""
        return self.env.text(self.polynomial)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __truediv__, __rtruediv__ = _on_number(operator.truediv), _on_number(operator.truediv, True)
    __and__ = __rand__ = _on_number(operator.and_)
    __or__ = __ror__ = _on_number(operator.or_)
    __xor__ = __rxor__ = _on_number(operator.xor)
    __lshift__, __rlshift__ = _on_number(operator.lshift), _on_number(operator.lshift, True)
    __rshift__, __rrshift__ = _on_number(operator.rshift), _on_number(operator.rshift, True)
    __rpow__ = _on_number(pow, True)
    __float__, __hash__, __repr__ = _on_number(float), _on_number(hash), _on_number(repr)  # type: ignore[assignment]

    def __pow__(self, exponent: Any, *modulus: Any) -> Any:
        if type(exponent) is int and 0 <= exponent <= 4 and not modulus:
            return math.prod([self] * exponent)
        return _on_number(pow)(self, exponent, *modulus)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.env.pin(self)

    __int__ = __index__

    def _itself(self, *_: Any) -> Size:
        return self

    __pos__ = __trunc__ = __floor__ = __ceil__ = __copy__ = __deepcopy__ = _itself

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (int(self),)

    def __sym_max__(self, other: Any) -> Any:
        return max(self, other) if isinstance(other, int | torch.SymInt) else float(max(self, other))

    def __sym_min__(self, other: Any) -> Any:
        return min(self, other) if isinstance(other, int | torch.SymInt) else float(min(self, other))

    def __sym_float__(self) -> torch.SymFloat:
        return torch.SymFloat(self.node.sym_float())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return numpy.array(int(self), *args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)


def is_symbolic(shape: Iterable[Any]) -> bool:
    """Whether a shape has a `Size` in it."""
    return Size in map(type, shape)


def resolved(n: Any) -> Any:
    """A `Size` in its simplest form, which is an int if it is pinned. PyTorch hands one back as a bare `SymInt`."""
    if not isinstance(n, _PYTORCHS):
        return n
    n = n.node.value
    return n.env.size(n.env.resolve(n.polynomial)) if type(n) is Size else n


def as_dimension(n: Any) -> Any:
    """Guards that a size is at least 2, or pins it. Broadcasting, strides and kernels all treat 0 and 1 specially."""
    if type(n) is not Size or n > 1:
        return resolved(n)
    return 1 if n == 1 else 0 if n == 0 else int(n)


def structure(item: Any) -> Any:
    """A key for a size, or for nested tuples and lists of them, whose hash pins nothing.

    Two keys are equal if their sizes are the same expressions in one trace. So it suits a cache, but a decision needs
    `==` on the sizes themselves, which may be equal in just some calls.
    """
    kind = type(item)
    if kind is tuple and _PLAIN.issuperset(map(type, item)):
        return item
    if kind is tuple or kind is list:
        return tuple([structure(part) for part in item])
    return item.node if kind is Size else item


def cached_by_size(function: Callable[..., _T]) -> Callable[..., _T]:
    """An `lru_cache` for a function whose first argument is an int or a `Size`."""
    of_ints = functools.lru_cache(maxsize=65536)(function)
    of_sizes = functools.lru_cache(maxsize=4096)(lambda node, *args: function(node.value, *args))
    return functools.wraps(function)(lambda n, *args: of_sizes(n.node, *args) if type(n) is Size else of_ints(n, *args))


def distinct(items: Iterable[_T]) -> list[_T]:
    """The items without repeats. Unlike a set, it compares sizes and does not hash them."""
    found: list[_T] = []
    for item in items:
        if item not in found:
            found.append(item)
    return found
