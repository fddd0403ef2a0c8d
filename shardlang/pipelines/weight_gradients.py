"""For zero-bubble: leaves the gradients of linear layers' weights out of a stage's backward, to be computed later."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from shardlang import compat
from shardlang.graph.linears import WeightGradient, linear_operands
from shardlang.graph.nodes import Graph, Node, Op, Ref, Value
from shardlang.graph.per_rank import PerRank
from shardlang.language.chunks import Split
from shardlang.language.mesh_shape import Coords
from shardlang.passes.eliminate_dead_code import eliminate_dead_code
from shardlang.planning.alias_analysis import aten


@attrs.frozen
class _Rank(PerRank):
    """The rank's number in the mesh."""

    def at(self, coords: Coords) -> int:
        rank = 0
        for split in self.splits:
            rank = rank * split.ways + coords[split.axis]
        return rank


@attrs.frozen(eq=False)
class Product:
    """A term of the gradient of a rank's input number `index`, which is `left.T @ right`."""

    rank: int
    index: int
    left: torch.Tensor
    right: torch.Tensor

    def add_to(self, weight: torch.Tensor) -> None:
        left, right = (x.flatten(0, -2) for x in (self.left, self.right))
        if weight.grad is None:
            weight.grad = left.t().mm(right).to(weight.grad_dtype)  # type: ignore[attr-defined]
        elif weight.grad.dtype == left.dtype:
            weight.grad.addmm_(left.t(), right)
        else:
            weight.grad.add_(left.t().mm(right))


class Postponed:
    """Collects the products that the backward of one stage has left out."""

    def __init__(self) -> None:
        self.products: list[Product] = []

    def take(self) -> list[Product]:
        products, self.products = self.products, []
        return products


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, how: Any) -> torch.Tensor:
        ctx.how = outputs_first, *_ = how
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        result = F.linear(x, weight if outputs_first else weight.t(), bias)
        return result.detach() if compat.is_view(result) else result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        (x, weight), (outputs_first, copies, postponed, rank, index) = ctx.saved_tensors, ctx.how
        # Compiled code may reuse a tensor's memory even while we hold a reference, so copy it.
        factors = [t.clone() if copies else t.detach() for t in ((gradient, x) if outputs_first else (x, gradient))]
        postponed.products.append(Product(rank, index, *factors))
        of_x = gradient.matmul(weight if outputs_first else weight.t()) if ctx.needs_input_grad[0] else None
        return of_x, None, gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None, None


_linear = compat.apply_directly(_Linear)


def postponing_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *how: Any) -> torch.Tensor:
    return _linear(x, weight, bias, how)


def postpone_weight_gradients(graph: Graph, weights: Collection[int], postponed: Postponed) -> Graph:
    """Rewrites each linear layer whose weight is one of the inputs at `weights`, as it is or transposed."""
    sources = {value: (index, False) for index, value in enumerate(graph.inputs) if index in weights}
    rank = _Rank(graph.mesh.ranks, tuple(map(Split, graph.mesh.axes, graph.mesh.sizes)))
    nodes: list[Node] = []
    for node in graph.nodes:
        if type(node) is WeightGradient and node.inputs[0] in sources:
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif (
            isinstance(node, Op) and node.target in (aten.t.default, aten.numpy_T.default) and node.inputs[0] in sources
        ):
            sources[node.outputs[0]] = sources[node.inputs[0]][0], not sources[node.inputs[0]][1]
        elif (operands := linear_operands(node)) and node.inputs[operands[1]] in sources:
            assert isinstance(node, Op)
            if operands[1] in node.reaches[0]:
                index, transposed = sources[node.inputs[operands[1]]]
                how = (node.target is aten.linear.default) != transposed, graph.tuning.compile, postponed, rank, index
                node = _postponing(node, operands, graph.inputs[index], how)
        nodes.append(node)
    return eliminate_dead_code(attrs.evolve(graph, nodes=tuple(nodes)))


def _postponing(node: Op, operands: tuple[int, int], weight: Value, how: Sequence[Any]) -> Op:
    bias = next((Ref(index) for index in range(len(node.inputs)) if index not in operands), None)
    fields: Any = {field.name: getattr(node, field.name) for field in attrs.fields(Op)}
    inputs = tuple(weight if index == operands[1] else value for index, value in enumerate(node.inputs))
    return Op(**fields | {"inputs": inputs, "target": postponing_linear, "args": (*map(Ref, operands), bias, *how)})
