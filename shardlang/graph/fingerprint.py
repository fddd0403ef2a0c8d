"""What two traces must have in common for their ranks to work together along an axis."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.errors import Source
from shardlang.graph.flow import gradient_sources
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value


def fingerprint(graph: Graph, axis: str) -> list[tuple[str, Source]]:
    """Describes, in order, each node that is not `V` along `axis` and each collective over it.

    What feeds only `V` ops, such as `arange(len(piece))`, is left out: it may differ harmlessly.
    """
    needed = {value for value in graph.outputs if value.layout.kind(axis) != "V"}
    shared: list[Node] = []
    for node in reversed(graph.nodes):
        if _crosses(node, axis) or not needed.isdisjoint(node.outputs):
            shared.append(node)
            needed.update(value for value in node.inputs if value.layout.kind(axis) != "V")
    names = {value: index for index, value in enumerate(graph.inputs) if value.layout.kind(axis) != "V"}
    lines = []
    for node in reversed(shared):
        lines.append((_describe(node, [names.get(value) for value in node.inputs]), node.source))
        names.update({value: -len(lines) for value in node.outputs if value.layout.kind(axis) != "V"})
    results = [(names.get(value), str(value.layout)) for value in graph.outputs]
    # A gradient that is None on only some ranks is no term of a sum.
    sources, last = gradient_sources(graph), graph.nodes[-1].source if graph.nodes else Source("", 0)
    reached = [f"#{i}" for i, value in enumerate(graph.inputs) if value.layout.kind(axis) == "R" and sources[value]]
    return [*lines, (f"return {results}", last), (f"gradients for the R arguments [{', '.join(reached)}]", last)]


def _crosses(node: Node, axis: str) -> bool:
    """Whether the ranks along `axis` take this step together."""
    if isinstance(node, Op):
        # Their shared stream moves on with each draw.
        return bool(node.random) and node.outputs[0].layout.kind(axis) != "V"
    if not isinstance(node, Reshard) or axis not in node.transfer.axes:
        return False
    (before,), (after,) = node.inputs, node.outputs
    # Casting a value without a gradient, or relabelling one as V, moves nothing in either phase.
    moves = after.layout.kind(axis) != "V" and (before.requires_grad or before.layout.kind(axis) not in "IR")
    return moves or bool(node.transfer.pairs)


def _describe(node: Node, inputs: list[int | None]) -> str:
    """Arguments of the function are #0, #1 and so on, and the results of earlier lines #-1, #-2 and so on."""
    outputs = ", ".join(_value(value) for value in node.outputs)
    names = ["a piece" if number is None else f"#{number}" for number in inputs]

    def text(arg: Any) -> str:
        if type(arg) in (tuple, list):
            return f"[{', '.join(map(text, arg))}]"
        if isinstance(arg, torch.device):
            # Each process has a GPU of its own.
            return arg.type
        if isinstance(arg, torch.Tensor) and arg.device.index is not None:
            return repr(arg.cpu())
        # An object's default repr holds its address, which differs between processes.
        return names[arg.index] if isinstance(arg, Ref) else type(arg).__name__ if " at 0x" in repr(arg) else repr(arg)

    if isinstance(node, Op):
        arguments = [*map(text, node.args), *(f"{name}={text(arg)}" for name, arg in node.kwargs)]
        return f"{node.name}({', '.join(arguments)}) -> {outputs}"
    assert isinstance(node, Reshard)
    transfer = node.transfer
    details = [transfer.combine] * (transfer.combine != "sum") + [text(transfer.pairs)] * bool(transfer.pairs)
    return f"reshard from {transfer.source.type_on(transfer.axes)} ({', '.join(names + details)}) -> {outputs}"


def _value(value: Value) -> str:
    form = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} {value.layout}"
    return form + ", with a gradient" * value.requires_grad
