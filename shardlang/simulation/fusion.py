"""A model of `torch.compile`: ops that multiply no matrices are fused, and recomputed rather than saved."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from shardlang import compat
from shardlang.graph.flow import readers
from shardlang.graph.nodes import Graph, Node, Op, Value
from shardlang.graph.redirect import redirect_gradient
from shardlang.planning.alias_analysis import AliasInfo, aten, local_bytes
from shardlang.planning.peak_memory import Footprint
from shardlang.simulation.op_costs import Costed, Kernels, OpCost, is_users, op_cost


def fused(graph: Graph) -> Graph:
    """The graph with one node for each kernel. An op joins a kernel if nothing else reads its results."""
    read_by, results = readers(graph.nodes), set(graph.outputs)
    last: dict[Node, Op] = {}
    members: dict[Node, list[Op]] = collections.defaultdict(list)
    for node in reversed(graph.nodes):
        if type(node) is Op and _fuses(node):
            kernels = {last.get(reader) for value in node.outputs for reader in read_by[value]}
            kernel = kernels.pop() if len(kernels) == 1 and results.isdisjoint(node.outputs) else None
            last[node] = kernel if kernel and kernel.region == node.region else node
            members[last[node]].append(node)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node not in last or all(map(_is_view, members[last[node]])):
            nodes.append(node)
        elif last[node] is node:
            nodes.append(_kernel(members[node][::-1]))
    # The first node of a checkpoint says whether the checkpoint reads what is gathered again.
    rereading = {node.region for node in graph.nodes if node.region and node.rereads}
    for index, node in enumerate(nodes):
        if node.region in rereading:
            nodes[index] = attrs.evolve(node, rereads=True)
            rereading.remove(node.region)
    return attrs.evolve(graph, nodes=tuple(nodes))


def _fuses(op: Op) -> bool:
    stays = op.random or op.keep or op.target is redirect_gradient or is_users(op)
    writes = isinstance(op.target, compat.OpOverload) and compat.schema(op.target).is_mutable
    return not (stays or writes) and not op_cost(op).forward.flops


def _is_view(op: Op) -> bool:
    return None not in op_cost(op).footprint.aliases.views


def _kernel(ops: Sequence[Op]) -> Costed:
    outputs, made = ops[-1].outputs, {value for op in ops for value in op.outputs}
    read: dict[Value, int] = {}
    needed, flows = set[Value](), {value for value in outputs if value.requires_grad}
    for op in reversed(ops):
        cost = op_cost(op)
        aliases = cost.footprint.aliases
        most = sum(map(local_bytes, op.outputs)) if _is_view(op) else cost.forward.bytes
        read |= {v: min(read.get(v, 0) + most, local_bytes(v)) for v in op.inputs if v not in made}
        flows.update(op.inputs[i] for value, own in zip(op.outputs, op.reaches) if value in flows for i in own)
        needed.update(op.outputs[index] for index in aliases.saved_outputs)
        recomputed = aliases.saved_bytes or (op is not ops[-1] and not needed.isdisjoint(op.outputs))
        needed.update(op.inputs if recomputed else [op.inputs[index] for index in aliases.saved_inputs])
    inputs = tuple(read)
    saved = [tuple(i for i, value in enumerate(values) if value in needed) for values in (inputs, outputs)]
    reached = tuple(index for index, value in enumerate(inputs) if value in flows)
    written = sum(map(local_bytes, outputs))
    reread = sum(read.get(value) or local_bytes(value) for value in (*inputs, *outputs) if value in needed)
    cost = OpCost(
        Kernels(bytes=sum(read.values()) + written),
        Kernels(bytes=written + reread + sum(local_bytes(inputs[index]) for index in reached)),
        Footprint(AliasInfo((None,) * len(outputs), saved[0], saved[1]), adds_in_place=True),
    )
    return Costed(
        inputs=inputs,
        outputs=outputs,
        source=ops[-1].source,
        region=ops[-1].region,
        rereads=any(op.rereads for op in ops),
        name="fused",
        # To the analyses of a graph, a kernel is like a product if it saves anything, and otherwise like a sum.
        target=aten.mul.Tensor if needed else aten.add.Tensor,
        args=(),
        reaches=tuple(reached if value.requires_grad else () for value in outputs),
        cost=cost,
    )
