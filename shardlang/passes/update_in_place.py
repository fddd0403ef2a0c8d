"""The pass that turns the update of a cache or a buffer back into in-place ops, so that the tensor is not copied.

Tracing made each write a pure op, which returns a changed copy, and the call ends by copying the last of those into
the tensor. A write may go into the tensor's own memory if nothing reads the old contents afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from shardlang import compat
from shardlang.graph.flow import readers
from shardlang.graph.nodes import Graph, Node, Op, Ref, Value
from shardlang.planning.alias_analysis import CASTS, aten, is_view, may_alias
from shardlang.planning.ordering import relabels

_VIEW_OF: dict[Any, Any] = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
"""The ops that write through a view, and that view."""


def update_in_place(graph: Graph, updates: Mapping[Value, Value]) -> tuple[Graph, set[Value]]:
    """`updates` maps inputs to their new contents. It must be the last pass, since it counts on the order of nodes.

    Also returns the inputs that the graph may be given as they are. Of any other it needs a copy, because backward or a
    result would see the update.
    """
    if not updates:
        return graph, set()
    analysis, replaced, unprotected = _Analysis(graph), dict[Node, list[Op]](), set[Value]()
    for old, new in updates.items():
        if (found := analysis.in_place(old, new)) is not None:
            replaced |= found
            unprotected.add(old)
    nodes = tuple(each for node in graph.nodes for each in replaced.get(node, [node]))
    return attrs.evolve(graph, nodes=nodes), unprotected


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.outputs, self.read_by = set(graph.outputs), readers(graph.nodes)
        self.index = {node: index for index, node in enumerate(graph.nodes)}
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self.has_backward = any(value.requires_grad for value in graph.outputs)

    def aliases(self, value: Value) -> set[Value]:
        """The value, and all that may be views of it."""
        found, todo = {value}, [value]
        while todo:
            for node in self.read_by.get(todo.pop(), ()):
                casts = isinstance(node, Op) and node.target in CASTS and node.inputs[0].dtype != node.outputs[0].dtype
                if not casts and not found.issuperset(node.outputs) and may_alias(node):
                    found.update(node.outputs)
                    todo += node.outputs
        return found

    def writes(self, new: Value) -> list[Op]:
        """In order, the ops that led to `new` by changing their first operand."""
        found, todo = set[Op](), [new]
        while todo:
            node = self.producers.get(todo.pop())
            if isinstance(node, Op) and _has_in_place_form(node):
                todo += () if node in found else node.inputs[: 1 + (node.target in _VIEW_OF)]
                found.add(node)
            elif node is not None and (is_view(node) if isinstance(node, Op) else relabels(node)):
                todo.append(node.inputs[0])
        return sorted(found, key=self.index.__getitem__)

    def in_place(self, old: Value, new: Value) -> dict[Node, list[Op]] | None:
        """What takes the place of each write that can be made in `old`. None if `old` must stay as it is."""
        memory, replaced, write_backs = self.aliases(old), dict[Node, list[Op]](), set[Node]()
        live = set(memory)
        for op in self.writes(new):
            later = {(v, node) for v in live for node in self.read_by.get(v, ()) if self.index[node] >= self.index[op]}
            if op in write_backs:
                replaced[op] = [_same_memory(op, *op.inputs)]
            elif op.inputs[0] in live and live.isdisjoint(op.inputs[1:]):
                own = self.write_backs(op)
                if any(node is not op and (node not in own or value is not node.inputs[0]) for value, node in later):
                    continue
                replaced[op] = _in_place(op)
                write_backs |= own
            else:
                continue
            live = {value for value, node in later if node is not op} | self.aliases(op.outputs[0])
            memory |= live
        # On one device too, a view of the updated tensor is a view of the caller's.
        escapes = not (self.outputs & memory) <= self.aliases(new)
        return None if escapes or self.is_saved(memory) else replaced

    def write_backs(self, op: Op) -> set[Node]:
        """If `op` changes a slice, the ops that put its result back into the tensors that it was cut from."""
        view: Any = self.producers.get(op.inputs[0])
        node: Any
        for node in self.read_by.get(op.outputs[0], ()):
            inverts = isinstance(view, Op) and isinstance(node, Op) and _VIEW_OF.get(node.target) is view.target
            if inverts and node.inputs == (view.inputs[0], op.outputs[0]) and node.args[2:] == view.args[1:]:
                return {node, *self.write_backs(node)}
        return set()

    def is_saved(self, values: Iterable[Value]) -> bool:
        """Whether backward may read one of `values`."""
        nodes = (node for value in values for node in self.read_by.get(value, ()))
        return self.has_backward and any(n.region or any(v.requires_grad for v in n.outputs) for n in nodes)


@functools.cache
def _in_place_form(op: compat.OpOverload) -> Any:
    """Such as `index_copy_` for `index_copy`, or None."""

    def parameters(overload: compat.OpOverload) -> list[Any]:
        return [(p.name, str(p.type), p.default_value) for p in compat.schema(overload).arguments]

    packet = getattr(aten, f"{compat.op_name(op)}_", None) if op.namespace == "aten" else None
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((overload for overload in overloads if parameters(overload) == parameters(op)), None)


def _has_in_place_form(op: Op) -> bool:
    if not isinstance(op.target, compat.OpOverload) or op.random or is_view(op) or op.args[:1] != (Ref(0),):
        return False
    before, after = op.inputs[0], op.outputs[0]
    fits = (before.dtype, before.device, before.layout.splits) == (after.dtype, after.device, after.layout.splits)
    return fits and (op.target in _VIEW_OF or _in_place_form(op.target) is not None) and before.shape == after.shape


def _in_place(op: Op) -> list[Op]:
    if op.target not in _VIEW_OF:
        return [attrs.evolve(op, target=_in_place_form(op.target), name=f"{op.name}_in_place")]
    base, part = op.inputs
    view, written = (attrs.evolve(part, dtype=base.dtype) for _ in range(2))
    return [
        _op_like(op, _VIEW_OF[op.target], [base], view, Ref(0), *op.args[2:]),
        _op_like(op, aten.copy_.default, [view, part], written, Ref(0), Ref(1)),
        _same_memory(op, base, written),
    ]


def _same_memory(op: Op, base: Value, written: Value) -> Op:
    """The result of `op`, which is `base` itself once `written`, a view of it, has been."""
    return _op_like(op, aten.alias.default, [base, written], op.outputs[0], Ref(0))


def _op_like(op: Op, target: Any, inputs: list[Value], output: Value, *args: Any) -> Op:
    return attrs.evolve(op, name=compat.op_name(target), target=target, inputs=(*inputs,), outputs=(output,), args=args)
