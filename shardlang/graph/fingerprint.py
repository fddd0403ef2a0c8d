"""What two traces must have in common for their ranks to work together along an axis."""

from __future__ import annotations

from shardlang.errors import Source
from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value, map_args


def fingerprint(graph: Graph, axis: str) -> list[tuple[str, Source]]:
    """Describes, in order, each node that is not `V` along `axis` and each collective over it.

    A constant that feeds only `V` ops, such as `arange(len(piece))`, is left out: it may differ harmlessly.
    """
    variable = set(graph.inputs)
    for node in graph.nodes:
        if not node.inputs and not (isinstance(node, Op) and node.random):
            continue
        if not node.inputs or not variable.isdisjoint(node.inputs) or _varies(node, axis):
            variable.update(node.outputs)
    needed = {value for value in graph.outputs if value.layout.kind(axis) != "V"}
    shared: list[Node] = []
    for node in reversed(graph.nodes):
        moves = isinstance(node, Reshard) and axis in node.transfer.axes and bool(node.transfer.pairs)
        matters = any(value in variable or value in needed for value in node.outputs)
        if moves or (matters and not _varies(node, axis)):
            shared.append(node)
            needed.update(value for value in node.inputs if value.layout.kind(axis) != "V")
    names = {value: index for index, value in enumerate(graph.inputs) if value.layout.kind(axis) != "V"}
    lines = []
    for node in reversed(shared):
        lines.append((_describe(node, [names.get(value) for value in node.inputs]), node.source))
        names.update({value: -len(lines) for value in node.outputs if value.layout.kind(axis) != "V"})
    results = [(names.get(value), str(value.layout)) for value in graph.outputs]
    return [*lines, (f"return {results}", graph.nodes[-1].source if graph.nodes else Source("", 0))]


def _varies(node: Node, axis: str) -> bool:
    return all(value.layout.kind(axis) == "V" for value in node.outputs)


def _describe(node: Node, inputs: list[int | None]) -> str:
    outputs = ", ".join(_value(value) for value in node.outputs)
    if isinstance(node, Op):
        # An object's default repr holds its address, which differs between processes.
        args = map_args(lambda a: type(a).__name__ if " at 0x" in repr(a) else a, (node.args, node.kwargs))
        return f"{node.name} -> {outputs} | {inputs} {args}"
    assert isinstance(node, Reshard)
    return f"{node.reason} -> {outputs} | {inputs} {node.transfer.combine} {node.transfer.pairs}"


def _value(value: Value) -> str:
    return f"{value.dtype} {list(value.shape)} {value.layout}" + " with a gradient" * value.requires_grad
