"""Matrix products and einsum. The second factor is the weight, and a bias is added once, after the sum."""

from __future__ import annotations

from typing import Any

import opt_einsum
import torch
import torch.nn.functional as F

from shardlang.rules.factoring import Args, Call, Factoring, trailing
from shardlang.rules.table import aten, expansion_for, rule, rule_for


def _linear_then_bias(a: Args) -> Any:
    return NotImplemented if a.bias is None else F.linear(a.input, a.weight) + a.bias


def _product_then_bias(a: Args) -> Any:
    bias, left, right = (value for value in vars(a).values() if isinstance(value, torch.Tensor))
    product = left @ right if a.alpha == 1 else left @ right * a.alpha
    # With beta=0 the bias is ignored, its NaNs too.
    return torch.add(product, bias if a.beta else bias.nan_to_num(0.0, 0.0, 0.0), alpha=a.beta)


rule(aten.linear, "... k, n k, n -> ... n", weight="weight", when_split={"k": _linear_then_bias})
rule(aten.mm.default, "m k, k n -> m n", weight="mat2")
rule(aten.bmm.default, "b m k, b k n -> b m n", weight="mat2")
rule(aten.mv, "m k, k -> m", weight="vec")
rule((aten.dot, aten.vdot), "k, k -> ")


@rule_for(aten.addmm.default, aten.baddbmm.default)
def addmm(call: Call) -> Factoring:
    bias, left, right = call.operands
    *batch, m, n = result = trailing(call.out.ndim)
    factors = {bias: trailing(bias.ndim), left: [*batch, m, "k"], right: [*batch, "k", n]}
    return Factoring(factors, [result], weight=right, when_split=[(["k"], _product_then_bias)])


@rule_for(aten.matmul)
def matmul(call: Call) -> Factoring:
    left, right = call.operands
    rows, columns = ["m"] * (left.ndim > 1), ["n"] * (right.ndim > 1)
    factors = {left: [*trailing(left.ndim - 2), *rows, "k"], right: [*trailing(right.ndim - 2), "k", *columns]}
    return Factoring(factors, [[*trailing(max(left.ndim, right.ndim) - 2), *rows, *columns]], weight=right)


def _terms(equation: str, tensors: Any) -> tuple[list[str], str]:
    """The subscripts of each operand and of the result, with any ellipsis spelled out."""
    shapes = [tuple(tensor.shape) for tensor in tensors]
    inputs, output, _ = opt_einsum.parser.parse_einsum_input([equation, *shapes], shapes=True)
    return inputs.split(","), output


def _sums_ellipsis(equation: str) -> bool:
    """PyTorch allows this, and opt_einsum does not."""
    return "..." in equation and "->" in equation and "..." not in equation.split("->")[1]


@expansion_for(aten.einsum)
def einsum_in_pairs(a: Args) -> Any:
    if len(a.tensors) <= 2 or _sums_ellipsis(a.equation):
        return NotImplemented
    terms, output = _terms(a.equation, a.tensors)
    shapes = [tuple(tensor.shape) for tensor in a.tensors]
    order, _ = opt_einsum.contract_path(f"{','.join(terms)}->{output}", *shapes, shapes=True)
    # A product takes its first factor's place in line, so that later operands stay the weights.
    left = list(zip(range(len(terms)), terms, a.tensors))
    for step in order:
        taken = sorted((left.pop(i) for i in sorted(step, reverse=True)), key=lambda entry: entry[0])
        place, term, product = taken[0]
        for i, (_, other_term, other) in enumerate(taken[1:], 2):
            rest = [entry[1] for entry in left + taken[i:]]
            kept = "".join(dict.fromkeys(c for c in term + other_term if c in "".join(rest) + output))
            kept = kept if rest else output
            term, product = kept, torch.einsum(f"{term},{other_term}->{kept}", product, other)
        left.append((place, term, product))
    return left[0][2]


@rule_for(aten.einsum)
def einsum(call: Call) -> Factoring | None:
    if _sums_ellipsis(call.args.equation):
        return None
    terms, output = _terms(call.args.equation, call.operands)
    linear = call.operands if len(terms) == 1 else ()
    return Factoring(dict(zip(call.operands, terms)), [output], linear=linear, weight=call.operands[-1])
