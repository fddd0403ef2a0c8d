"""Softmax and normalisation. Over a split dimension, ranks exchange only statistics, such as a max and a sum."""

from __future__ import annotations

from typing import Any

import torch

from shardlang import compat
from shardlang.rules.batches import along
from shardlang.rules.factoring import Args, Call, Factoring, dims_of, trailing
from shardlang.rules.reductions import widened, with_gradient_of
from shardlang.rules.table import aten, meta_kernel_for, rule_for


@rule_for(aten.softmax.int, aten._softmax, aten.log_softmax.int, aten._log_softmax)
def softmax(call: Call) -> Factoring:
    def across(a: Args) -> Any:
        x = widened(a.self.to(call.out.dtype))
        x = x - x.detach().amax(a.dim, True)
        weights = x.exp()
        total = weights.sum(a.dim, True)
        return (x - total.log() if "log" in compat.op_name(call.op) else weights / total).to(call.out.dtype)

    dims = dims_of(call.args.dim, call.x.ndim)
    return along(call, dims if 0 in call.x.shape else [], when_split=[(dims, across)])


@rule_for(aten.layer_norm, aten.rms_norm)
def norm(call: Call) -> Factoring:
    count = len(call.args.normalized_shape)

    def across(a: Args) -> Any:
        x, dims = widened(a.input), list(range(-count, 0))
        if compat.op_name(call.op) == "layer_norm":
            x = x - x.mean(dims, True)
        eps = torch.finfo(x.dtype).eps if a.eps is None else a.eps
        x = x * (x.square().mean(dims, True) + eps).rsqrt()
        x = x if a.weight is None else x * a.weight
        return (x if getattr(a, "bias", None) is None else x + a.bias).to(call.out.dtype)

    operands = {operand: trailing(operand.ndim) for operand in call.operands}
    return Factoring(operands, [trailing(call.out.ndim)], when_split=[(trailing(count), across)])


@meta_kernel_for("native_layer_norm", lambda a: a.input.device.type == "cpu" and a.input.dtype.itemsize < 4)
def native_layer_norm_on_the_cpu(a: Args) -> Any:
    """A GPU returns the statistics in float32, as PyTorch's meta kernel does. The CPU uses the parameters' dtype."""
    result, *statistics = aten.native_layer_norm(*vars(a).values())
    dtype = next(x.dtype for x in (a.weight, a.bias, a.input) if x is not None)
    return result, *(x.to(dtype) for x in statistics)


@rule_for(aten.native_layer_norm.default)
def native_layer_norm(call: Call) -> Factoring:
    dims = range(call.x.ndim)
    return along(call, list(dims[len(dims) - len(call.args.normalized_shape) :]))


@rule_for(aten._safe_softmax, aten._softmax_backward_data, aten._log_softmax_backward_data)
def within_dim(call: Call) -> Factoring:
    dims = range(call.x.ndim)
    return Factoring(dict.fromkeys(call.operands, dims), [dims], whole=dims_of(call.args.dim, call.x.ndim))


@rule_for(aten.renorm.default)
def renorm(call: Call) -> Factoring:
    return along(call, [d for d in range(call.x.ndim) if d != call.args.dim % call.x.ndim])


@rule_for(aten.cosine_similarity)
def cosine_similarity(call: Call) -> Factoring:
    dims = trailing(max(operand.ndim for operand in call.operands))
    summed = [dims[d] for d in dims_of(call.args.dim, len(dims))]

    def across(a: Args) -> Any:
        pair = torch.broadcast_tensors(a.x1.to(call.out.dtype), a.x2.to(call.out.dtype))
        norms = [torch.linalg.vector_norm(x, 2, a.dim, True) for x in pair]
        x1, x2 = (x / with_gradient_of(norm.detach().clamp_min(a.eps), norm) for x, norm in zip(pair, norms))
        return (x1 * x2).sum(a.dim)

    factors = {operand: trailing(operand.ndim) for operand in call.operands}
    return Factoring(factors, [[f for f in dims if f not in summed]], when_split=[(summed, across)])
