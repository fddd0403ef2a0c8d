"""Counts the floating-point operations of one op on one rank.

As is the custom, only matrix products, convolutions and attention count, and a multiply-add is two operations.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardlang import compat
from shardlang.graph import probing
from shardlang.graph.eager_ops import Route
from shardlang.graph.nodes import Op, Ref, map_args
from shardlang.graph.per_rank import PerRank
from shardlang.language.mesh_shape import Coords

Flops = tuple[int, int]
"""The operations of forward, and those of backward."""

_Formula = TypeVar("_Formula", bound=Callable[..., Flops])
_FORMULAS: dict[Any, Callable[..., Flops]] = {}


def flop_formula_for(*targets: Any) -> Callable[[_Formula], _Formula]:
    """Decorates the count for an op that PyTorch's `FlopCounterMode` does not count as its kernel runs.

    The formula takes the arguments of one rank's call, with a meta tensor of the local shape for each tensor.
    """

    def add(formula: _Formula) -> _Formula:
        _FORMULAS.update(dict.fromkeys(targets, formula))
        return formula

    return add


def has_formula(op: Op) -> bool:
    return op.target in _FORMULAS


def op_flops(op: Op, coords: Coords) -> Flops:
    """An op that runs the user's own code counts as 0, unless it has a `register_flop_formula`.

    The experts of `sl.route` count at an even load.
    """
    if isinstance(op, Route):
        return op.flops(coords)
    if not has_formula(op) and not _may_multiply(op.target):
        return 0, 0
    tensors = tuple((v.layout.local_shape(v.shape, coords), v.dtype, v.requires_grad) for v in op.inputs)
    if not tensors or any(0 in shape for shape, _, _ in tensors):
        return 0, 0

    def local(arg: Any) -> Any:
        return arg.at(coords) if isinstance(arg, PerRank) else arg

    args, kwargs = _tuples(map_args(local, (op.args, op.kwargs)))
    return _count(op.target, args, kwargs, tensors)


def _tuples(args: Any) -> Any:
    return tuple(map(_tuples, args)) if type(args) in (tuple, list) else args


def _may_multiply(target: Any) -> bool:
    return isinstance(target, compat.OpOverload) and torch.Tag.pointwise not in target.tags and not target.is_view


@functools.lru_cache(maxsize=4096)
def _count(target: Any, args: Any, kwargs: Any, tensors: Any) -> Flops:
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton, which is slow.

    def example(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor) and target not in _FORMULAS:
            return arg.to(probing.META)
        return inputs[arg.index] if isinstance(arg, Ref) else arg

    with probing.isolated():
        inputs = [probing.meta_tensor(shape, dtype).requires_grad_(flows) for shape, dtype, flows in tensors]
        if target in _FORMULAS:
            return probing.call(_FORMULAS[target], args, dict(kwargs), example)
        with FlopCounterMode(display=False) as counter:
            try:
                returned = probing.call(target, args, dict(kwargs), example)
            except Exception:
                # Every op that PyTorch counts runs on meta tensors.
                return 0, 0
            forward = counter.get_total_flops()
            results = returned if isinstance(returned, tuple | list) else [returned]
            if forward and (flowing := [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]):
                torch.autograd.backward(flowing, [torch.empty_like(result) for result in flowing])
            return forward, counter.get_total_flops() - forward


def product_flops(multiplies: int, *factors: torch.Tensor) -> Flops:
    """For a matrix product, whose backward is one product of the same size for each factor that needs a gradient."""
    return 2 * multiplies, 2 * multiplies * sum(factor.requires_grad for factor in factors)


def attention_flops(scores: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Flops:
    """For a fused kernel that computes `scores` scores in all. Its backward computes them again."""
    width, value_width = query.shape[-1], value.shape[-1]
    flows = query.requires_grad or key.requires_grad or value.requires_grad
    return 2 * scores * (width + value_width), 2 * scores * (3 * width + 2 * value_width) * flows
