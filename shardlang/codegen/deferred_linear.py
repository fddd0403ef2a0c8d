"""Runs a linear layer as two autograd nodes, so that backward can compute its weight's gradient after its input's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from shardlang import compat
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.selective import Slot

if TYPE_CHECKING:
    from shardlang.codegen.opaque_calls import OpaqueCalls

aten = torch.ops.aten


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.flatten(0, -2)


def _product(sizes: Any, factors: Tensors) -> Tensors:
    with compat.without_autocast():
        return [factors[0].t().mm(factors[1])]


class _WeightGradient(torch.autograd.Function):
    """Under `torch.compile` the product is an opaque call, which the compiler cannot move away from its collective."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, opaque_calls: OpaqueCalls | None = None) -> torch.Tensor:
        ctx.factors, ctx.transposed, ctx.opaque_calls = None, not weight.is_contiguous(), opaque_calls
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, total: torch.Tensor | None) -> Any:
        """`total` is the gradient from the weight's later uses, such as later chunks. Nothing else holds it."""
        if ctx.factors is None:
            return total, None
        (left, right), ctx.factors = map(_rows, ctx.factors), None
        if total is not None and not ctx.opaque_calls and not torch.is_grad_enabled():
            return total.addmm_(left.t(), right), None
        # A gradient that lies in memory as its weight does is stored without a copy.
        left, right = (right, left) if ctx.transposed else (left, right)
        form = (left.shape[1], right.shape[1]), left.dtype, left.device
        own = ctx.opaque_calls.call(_product, [left, right], [form])[0] if ctx.opaque_calls else left.t().mm(right)
        own = own.t() if ctx.transposed else own
        return own if total is None else total + own, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        outputs_first: bool,
        slot: Slot | None,
    ) -> torch.Tensor:
        ctx.later, ctx.outputs_first = weight.grad_fn, outputs_first
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight if ctx.needs_input_grad[0] else None)
        if slot and slot.kept.recomputing:
            return slot.load()[0]
        result = F.linear(x, weight if outputs_first else weight.t(), bias)
        if slot:
            slot.store([result])
        # Autograd forbids a write into a view that is made here.
        return result.detach() if compat.is_view(result) else result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None, None
        x, weight = ctx.saved_tensors
        if compat.backward_will_run(ctx.later):
            ctx.later.factors = (gradient, x) if ctx.outputs_first else (x, gradient)
        of_x = None if weight is None else gradient.matmul(weight if ctx.outputs_first else weight.t())
        return of_x, None, _rows(gradient).sum(0) if ctx.needs_input_grad[2] else None, None, None


weight_gradient = compat.apply_directly(_WeightGradient)
_linear = compat.apply_directly(_Linear)

DEFERRED_LINEARS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.linear.default: lambda x, weight, bias=None, slot=None: _linear(x, weight, bias, True, slot),
    aten.matmul.default: lambda x, weight, slot=None: _linear(x, weight, None, False, slot),
    aten.mm.default: lambda x, weight, slot=None: _linear(x, weight, None, False, slot),
    aten.addmm.default: lambda bias, x, weight, slot=None: _linear(x, weight, bias, False, slot),
}
"""For each op, a function with its arguments. The weight must be a result of `weight_gradient`.

A `slot` is where a selective checkpoint keeps the product.
"""
