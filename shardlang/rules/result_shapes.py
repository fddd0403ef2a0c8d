"""Result shapes of the ops whose meta kernels would pin symbolic sizes, or take long over them.

Each function stands for a call that is valid at the traced sizes. It must compare whatever else has to match, so that
the call stays valid wherever those guards hold. The result is a new tensor, with its dimensions in the same order in
memory as at the traced sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang.language.layout import Shape
from shardlang.rules.factoring import Args, Operand
from shardlang.rules.table import aten

RESULT_SHAPES: dict[Any, Callable[[Args], Shape | None]] = {}
"""By op or tag. A function returns None for a call that it does not cover."""


def _shape_for(*ops: Any) -> Callable[[Any], Any]:
    return lambda function: RESULT_SHAPES.update(dict.fromkeys(ops, function))


def _broadcast(*shapes: Sequence[int]) -> Shape | None:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, n in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = n
            elif n != 1 and n != result[dim]:
                return None
    return tuple(result)


@_shape_for(torch.Tag.pointwise)
def pointwise(a: Args) -> Shape | None:
    operands = [arg for arg in vars(a).values() if isinstance(arg, Operand)]
    return _broadcast(*(operand.shape for operand in operands)) if operands else None


@_shape_for(aten.full.default)
def full(a: Args) -> Shape | None:
    return tuple(a.size) if all(n >= 0 for n in a.size) else None


@_shape_for(aten.linear.default)
def linear(a: Args) -> Shape | None:
    if a.weight.ndim != 2 or a.input.shape[-1] != a.weight.shape[1]:
        return None
    fits = a.bias is None or a.bias.shape == a.weight.shape[:1]
    return (*a.input.shape[:-1], a.weight.shape[0]) if fits else None


@_shape_for(aten.scaled_dot_product_attention.default)
def attention(a: Args) -> Shape | None:
    query, key, value = a.query.shape, a.key.shape, a.value.shape
    if not len(query) == len(key) == len(value) > 2 or query[:-3] != key[:-3] or key[:-1] != value[:-1]:
        return None
    heads_fit = query[-3] % key[-3] == 0 if a.enable_gqa and key[-3] else query[-3] == key[-3]
    scores = (*query[:-1], key[-2])
    mask_fits = a.attn_mask is None or _broadcast(scores, a.attn_mask.shape) == scores
    return (*query[:-1], value[-1]) if heads_fit and query[-1] == key[-1] and mask_fits else None


@_shape_for(aten.rms_norm.default, aten.layer_norm.default)
def norm(a: Args) -> Shape | None:
    shapes = [operand.shape for operand in (a.weight, getattr(a, "bias", None)) if operand is not None]
    shapes.append(a.input.shape[a.input.ndim - len(a.normalized_shape) :])
    return a.input.shape if all(shape == tuple(a.normalized_shape) for shape in shapes) else None


@_shape_for(aten.cross_entropy_loss.default, aten.nll_loss_nd.default, aten.nll_loss.default)
def class_loss(a: Args) -> Shape | None:
    if a.self.ndim < 2 or (a.weight is not None and a.weight.shape != a.self.shape[1:2]):
        return None
    batch = (a.self.shape[0], *a.self.shape[2:])
    if a.target.shape != (a.self.shape if a.target.dtype.is_floating_point else batch):
        return None
    return () if a.reduction else batch
