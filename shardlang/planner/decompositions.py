"""Replaces the ops that have no sharding rule by their parts, as the tracer does once an operand is split."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat, trees
from shardlang.api.shard_fn import shard_fn
from shardlang.errors import ShardTypeError
from shardlang.graph.eager_ops import Route
from shardlang.graph.nodes import Graph, Node, Op, Ref, Value
from shardlang.planner.dimensions import arguments_with, meta_like, rule_of
from shardlang.rules.table import aten
from shardlang.runtime.mesh import Mesh


def decomposed(nodes: Sequence[Node], mesh: Mesh) -> list[Node]:
    """`nodes`, which compute whole values on `mesh`, with as few ops as possible that have no rule."""
    known: dict[Any, Graph | None] = {}

    def expand(node: Node) -> list[Node]:
        if isinstance(node, Route):
            return [each for part in _with_experts_inline(node, mesh) for each in expand(part)]
        if not isinstance(node, Op) or not isinstance(node.target, compat.OpOverload) or rule_of(node):
            return [node]
        key = node.target, repr((node.args, node.kwargs)), tuple((value.shape, value.dtype) for value in node.inputs)
        if key not in known:
            known[key] = _parts(node, mesh) if node.inputs and not node.random else None
        # An op whose decomposition calls it again is left as it is there.
        parts, known[key] = known[key], None
        expanded = [each for part in _spliced(parts, node) for each in expand(part)] if parts else []
        known[key] = parts
        return expanded or [node]

    return [part for node in nodes for part in expand(node)]


def _traced(function: Callable[..., Any], inputs: Sequence[Value], mesh: Mesh) -> Graph | None:
    try:
        with mesh:
            return shard_fn(function).plan(*map(meta_like, inputs))._checked
    except (ShardTypeError, RuntimeError):
        # The function reads values or strides, so the tracer gathers its operands too.
        return None


def _parts(node: Op, mesh: Mesh) -> Graph | None:
    op: Any = node.target
    decompose = functools.partial(compat.decompose, op) if compat.is_composite(op) else compat.python_decomposition(op)

    def run(*operands: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = arguments_with(node, operands)
        # Otherwise the tracer would be handed the op itself again.
        with compat.without_torch_function():
            returned = decompose(*args, **kwargs)
        return [leaf for leaf in trees.leaves(returned) if isinstance(leaf, torch.Tensor)]

    graph = _traced(run, node.inputs, mesh) if decompose else None
    return graph if graph and [v.shape for v in graph.outputs] == [v.shape for v in node.outputs] else None


def _with_experts_inline(node: Route, mesh: Mesh) -> list[Node]:
    """The ops of the experts' function, between one that hands it rows and one that takes their results."""
    (tokens, choices, *_), weights = node.inputs, node.inputs[node.first_weight :]
    rows = attrs.evolve(tokens, shape=(node.cost.rows, *tokens.shape[1:]))

    def run(rows: torch.Tensor, *weights: torch.Tensor) -> Any:
        return node.target(rows, torch.full((node.experts,), len(rows) // node.experts, device=rows.device), *weights)

    def opaque(name: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        return Op(inputs=tuple(inputs), outputs=tuple(outputs), source=node.source, name=name, target=run, args=())

    if (graph := _traced(run, (rows, *weights), mesh)) is None:
        return [opaque(node.name, node.inputs, node.outputs)]
    results = graph.outputs[0]
    experts = _spliced(graph, opaque(node.name, (rows, *weights), [results]))
    combine = opaque("combine", [results, *node.inputs[1 : node.first_weight]], node.outputs)
    return [opaque("dispatch", [tokens, choices], [rows]), *experts, combine]


def _spliced(parts: Graph, node: Op) -> list[Node]:
    """A copy of the nodes of `parts` that reads the inputs of `node`, and gives its outputs."""
    values: dict[Value, Value] = dict(zip(parts.inputs, node.inputs))
    nodes: list[Node] = []
    for part in parts.nodes:
        values.update((value, attrs.evolve(value)) for value in part.outputs)
        inputs, outputs = (tuple(values.get(value, value) for value in side) for side in (part.inputs, part.outputs))
        nodes.append(attrs.evolve(part, inputs=inputs, outputs=outputs))
    alias: dict[str, Any] = {"name": "alias", "target": aten.alias.default, "args": (Ref(0),), "source": node.source}
    return nodes + [Op(inputs=(values[own],), outputs=(out,), **alias) for own, out in zip(parts.outputs, node.outputs)]
