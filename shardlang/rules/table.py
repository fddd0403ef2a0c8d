"""The table of rules, and the ways to add to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from shardlang import compat
from shardlang.rules.factoring import Args, Call, Expansion, Factor, Factoring, Operand, trailing

aten: Any = torch.ops.aten

Rule = Callable[[Call], Factoring | None]
"""A sharding rule. It returns None for a call that it does not cover."""

_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES: dict[Any, Rule] = {}
"""The rules, keyed by overload, overload packet, `torch.Tag` or `autograd.Function`. The most specific key wins.

An op that exists only once its module has been imported is keyed by its qualified name.
"""

EXPANSIONS: dict[Any, Expansion] = {}

REWRITES: dict[Any, Expansion] = {}
"""Replacements for calls that cannot be traced as they are. They run before shape inference, and may mutate."""

STAND_INS: dict[Any, Callable[..., Any]] = {}
"""Replacements for Python functions that cannot be traced as written. They may return `NotImplemented`."""

NEEDS_VALUES: dict[Any, Callable[[Args], bool]] = {}
"""Ops whose result shapes are found by running them on real dummy tensors, because meta tensors do not work.

Each has a predicate that says for which calls the shapes do not depend on values.
"""

META_KERNELS: dict[Any, Callable[[Args], Expansion | None]] = {}
"""For a call whose meta kernel is missing or wrong, each gives a function that computes the results' meta tensors."""

KERNEL_WRAPPERS: dict[Any, Callable[..., Any]] = {}
"""Functions that a rank calls in place of an op, with the same arguments, to give its kernel the strides it needs."""

_library = torch.library.Library("shardlang", "DEF")


def ops_named(names: str) -> list[Any]:
    """Those of the named aten ops that this release of PyTorch has."""
    return [getattr(aten, name) for name in names.split() if hasattr(aten, name)]


def _adder(table: dict[Any, Any], ops: Sequence[Any]) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        table.update(dict.fromkeys(ops, function))
        return function

    return add


def rule_for(*ops: Any) -> Callable[[_Function], _Function]:
    """Decorates a function from a `Call` to its `Factoring`."""
    return _adder(RULES, ops)


def expansion_for(*ops: Any) -> Callable[[_Function], _Function]:
    """Decorates a function that is tried before the op's rule. It may decline with `NotImplemented`."""
    return _adder(EXPANSIONS, ops)


def rewrite_for(*ops: Any) -> Callable[[_Function], _Function]:
    """Decorates an entry of `REWRITES`. It may decline with `NotImplemented`."""
    return _adder(REWRITES, ops)


def stand_in_for(*functions: Any) -> Callable[[_Function], _Function]:
    """Decorates an entry of `STAND_INS`."""
    return _adder(STAND_INS, functions)


def needs_values(names: str, when: Callable[[Args], bool] = lambda _: True) -> None:
    NEEDS_VALUES.update(dict.fromkeys(ops_named(names), when))


def meta_kernel_for(names: str, when: Callable[[Args], bool] = lambda _: True) -> Callable[[_Function], _Function]:
    """Decorates an entry of `META_KERNELS`."""

    def add(function: _Function) -> _Function:
        META_KERNELS.update(dict.fromkeys(ops_named(names), lambda args: function if when(args) else None))
        return function

    return add


def local_op(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function of local tensors as a custom op, so that an expansion can call it and it can have a rule."""

    def define(function: Callable[..., Any]) -> Any:
        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return getattr(torch.ops.shardlang, function.__name__).default

    return define


def look_up(table: Mapping[Any, _Function], op: Any) -> _Function | None:
    keys = (op, op.name(), op.overloadpacket, *op.tags) if isinstance(op, compat.OpOverload) else (op,)
    return next((table[key] for key in keys if key in table), None)


def rule(
    ops: Any,
    pattern: str,
    *,
    whole: str = "",
    linear: str = "",
    weight: str = "",
    when_split: Mapping[str, Expansion] | None = None,
) -> None:
    """Gives one op, or a tuple of them, a rule such as `"... k, n k -> ... n"`.

    The pattern names the tensor arguments in order, and may name optional ones that a call leaves out at the
    end. `_` is a dimension that stays whole. `linear` and `weight` name arguments.
    """
    operands, results = ([term.split() for term in side.split(",")] for side in pattern.split("->"))

    def factor(call: Call) -> Factoring | None:
        inputs = [_fit(term, operand.ndim) for term, operand in zip(operands, call.operands)]
        outputs = [_fit(term, result.ndim) for term, result in zip(results, call.results)]
        if len(call.operands) > len(operands) or len(call.results) != len(results) or None in inputs + outputs:
            return None
        return Factoring(
            {operand: factors or () for operand, factors in zip(call.operands, inputs)},
            [factors or () for factors in outputs],
            whole=whole.split(),
            linear=[arg for name in linear.split() if isinstance(arg := call.get(name), Operand)],
            weight=call.get(weight),
            when_split=[(factors.split(), expansion) for factors, expansion in (when_split or {}).items()],
        )

    rule_for(*(ops if isinstance(ops, tuple) else (ops,)))(factor)


def _fit(term: list[str], ndim: int) -> list[Factor] | None:
    """The factors of one term of a pattern for a tensor of `ndim` dimensions, or None if the term does not fit."""
    factors: list[Factor] = [None if name == "_" else name for name in term]
    if "..." in term and ndim >= len(term) - 1:
        at = term.index("...")
        factors[at : at + 1] = trailing(ndim - len(term) + 1)
    return factors if len(factors) == ndim else None
