"""Shape inference for an op whose arguments hold symbolic sizes.

The op is first probed at the traced call's sizes, like any other. It then runs on meta tensors of the symbolic shapes,
which gives its results' shapes as expressions, and guards every comparison that PyTorch makes on the way. An op that
cannot run so, or whose two runs disagree, has its sizes pinned by the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph import probing
from shardlang.graph.nodes import map_args
from shardlang.language.sizes import as_dimension, hinted, resolved
from shardlang.rules.factoring import Local, Operand, Result, named
from shardlang.rules.result_shapes import RESULT_SHAPES
from shardlang.rules.table import NEEDS_VALUES, look_up, ops_named
from shardlang.tracing.inference.shapes import Inferred, infer, run_on
from shardlang.tracing.strides import DimOrder

_DROPOUTS = ops_named("dropout feature_dropout alpha_dropout feature_alpha_dropout")
"""When they drop nothing they return their operand, but their symbolic kernels return a copy."""


def with_numbers(replace: Callable[[Any], Any], op: Any, given: Local, operands: Sequence[Operand]) -> Any:
    """The last three arguments after `replace`, which is `hinted` or `pinned`. A user's function holds shapes too."""
    op, given, operands = replace((op, given, tuple(operands)))
    return op, given if isinstance(op, compat.OpOverload) else attrs.evolve(given, target=op.apply), operands


def infer_symbolic(op: Any, given: Local, operands: Sequence[Operand]) -> Inferred | None:
    """None if the results are known only for the traced call's sizes."""
    if look_up(NEEDS_VALUES, given.target):
        return None
    plain = infer(*with_numbers(hinted, op, given, operands))
    if getattr(op, "overloadpacket", None) in _DROPOUTS and plain.results[0].unchanged:
        result = attrs.evolve(plain.results[0], shape=operands[0].shape, stride=operands[0].stride)
        return Inferred((result,), result)
    if isinstance(plain.returned, Result) and (computed := _by_formula(given, operands, plain.returned)):
        return Inferred((computed,), computed)
    expected = plain.returned if isinstance(plain.returned, tuple | list) else [plain.returned]
    with probing.isolated(), torch.no_grad(), compat.symbolic_meta_kernels():
        try:
            tensors = [probing.meta_tensor(operand.shape, operand.dtype, operand.stride) for operand in operands]
            returned = run_on(given, tensors)
        except Exception:
            return None
        flat = returned if isinstance(returned, tuple | list) else [returned]
        if len(flat) != len(expected):
            return None
        found = [
            _result(out, want, tensors) if isinstance(want, Result) else map_args(resolved, out)
            for out, want in zip(flat, expected)
        ]
    if hinted([_without_strides(entry) for entry in found]) != [_without_strides(entry) for entry in expected]:
        return None
    results = tuple(entry for entry in found if isinstance(entry, Result))
    return Inferred(results, type(plain.returned)(found) if expected is plain.returned else found[0])


def _by_formula(given: Local, operands: Sequence[Operand], plain: Result) -> Result | None:
    formula, order = look_up(RESULT_SHAPES, given.target), DimOrder.of(plain.shape, plain.stride)
    if formula is None or plain.view_of is not None or not order.dense:
        return None
    for operand in operands:
        # The result's order in memory follows from those of the operands, which sorting guards.
        sorted(stride for n, stride in zip(operand.shape, operand.stride) if n != 1)
    shape = formula(named(given.target, given.args, given.kwargs))
    if shape is None or hinted(shape) != plain.shape:
        return None
    return attrs.evolve(plain, shape=shape, stride=order.strides(shape))


def _without_strides(entry: Any) -> Any:
    return attrs.evolve(entry, stride=()) if isinstance(entry, Result) else entry


def _result(out: Any, plain: Result, tensors: Sequence[torch.Tensor]) -> Result | None:
    """`plain` with the symbolic shape and strides of `out`, if that is the same result."""
    if not isinstance(out, torch.Tensor) or hinted(shape := tuple(map(resolved, out.shape))) != plain.shape:
        return None
    shape = tuple(map(as_dimension, shape))
    if plain.view_of is not None and probing.aliased_input(out, tensors) != plain.view_of:
        return None
    strides = tuple(map(resolved, out.stride()))
    pairs = list(zip(strides, hinted(strides), plain.stride))
    if all(n == 1 or hint == stride for n, (_, hint, stride) in zip(plain.shape, pairs)):
        return attrs.evolve(
            plain, shape=shape, stride=tuple(s if hint == stride else stride for s, hint, stride in pairs)
        )
    # PyTorch's symbolic kernels do not always order the dimensions of a new tensor as the others do.
    order = DimOrder.of(plain.shape, plain.stride)
    if plain.view_of is not None or not order.dense:
        return None
    return attrs.evolve(plain, shape=shape, stride=order.strides(shape))
