"""Matrix products and einsum. The second matrix counts as the weight. A bias is added once, after the all-reduce."""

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
    _, left, right = (value for value in vars(a).values() if isinstance(value, torch.Tensor))
    return _plus_bias(a, left @ right)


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
    """Whether the equation sums over its ellipsis, which PyTorch allows and opt_einsum does not."""
    return "..." in equation and "->" in equation and "..." not in equation.split("->")[1]


@expansion_for(aten.einsum)
def einsum_in_pairs(a: Args) -> Any:
    if len(a.tensors) <= 2 or _sums_ellipsis(a.equation):
        return NotImplemented
    terms, output = _terms(a.equation, a.tensors)
    shapes = [tuple(tensor.shape) for tensor in a.tensors]
    order, _ = opt_einsum.contract_path(f"{','.join(terms)}->{output}", *shapes, shapes=True)
    # A product takes the position of its first operand, so that later operands still count as the weights.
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


def _plus_bias(a: Args, product: Any) -> Any:
    """The last step of `addmm` and its kin. With beta=0 the bias is ignored, its NaNs too."""
    exact = not (product.is_floating_point() or product.is_complex())
    alpha, beta = (int(scale) if exact else scale for scale in (a.alpha, a.beta))
    product = product if alpha == 1 else product * alpha
    return torch.add(product, a.self if beta else a.self.nan_to_num(0.0, 0.0, 0.0), alpha=beta)


@rule_for(aten.addmv.default)
def addmv(call: Call) -> Factoring:
    bias, matrix, vector = call.operands
    factors = {bias: ["m"] * bias.ndim, matrix: ["m", "k"], vector: ["k"]}
    return Factoring(factors, [["m"]], weight=vector, when_split=[(["k"], _product_then_bias)])


@rule_for(aten.addr.default)
def addr(call: Call) -> Factoring:
    bias, left, right = call.operands
    m, n = result = trailing(2)
    return Factoring({bias: trailing(bias.ndim), left: [m], right: [n]}, [result])


@rule_for(aten.addbmm.default)
def addbmm(call: Call) -> Factoring:
    def product_then_bias(a: Args) -> Any:
        return _plus_bias(a, torch.einsum("bmk,bkn->mn", a.batch1, a.batch2))

    bias, left, right = call.operands
    m, n = result = trailing(2)
    factors = {bias: trailing(bias.ndim), left: ["b", m, "k"], right: ["b", "k", n]}
    return Factoring(factors, [result], weight=right, when_split=[(["b", "k"], product_then_bias)])


def _bilinear_then_bias(a: Args) -> Any:
    return NotImplemented if a.bias is None else F.bilinear(a.input1, a.input2, a.weight) + a.bias


rule(aten.bilinear, "... i, ... j, n i j, n -> ... n", weight="weight", when_split={"i j": _bilinear_then_bias})
