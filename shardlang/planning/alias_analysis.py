"""Alias analysis: which inputs an op's outputs share memory with, and which tensors it saves for backward."""

from __future__ import annotations

import math
import types
from collections.abc import Collection
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph import probing
from shardlang.graph.eager_ops import EagerOp, Route
from shardlang.graph.nodes import ATTENTION, Graph, Node, Op, Ref, Reshard, Value
from shardlang.graph.per_rank import PerRank
from shardlang.language.chunks import local_sizes
from shardlang.language.sizes import Size, as_dimension, hinted, pinned, sizes_in, structure

aten = torch.ops.aten

CASTS = {aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other, aten.type_as.default, compat.TO_COPY}
CONTRACTIONS = {aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default, aten.addmm.default}
"""They keep no output for backward, and give new tensors as outputs and as their factors' gradients."""

_MOST_REMEMBERED = 20_000


@attrs.frozen
class AliasInfo:
    views: tuple[int | None, ...]
    """For each output, the input whose memory it shares."""
    saved_inputs: tuple[int, ...] = ()
    saved_outputs: tuple[int, ...] = ()
    traced_bytes: int = 0
    sizes: tuple[Size, ...] = ()
    """The symbolic sizes on which `traced_bytes` may depend."""

    @property
    def saved_bytes(self) -> int:
        """The size of the other tensors that it saves."""
        pinned(self.sizes if self.traced_bytes else ())
        return self.traced_bytes


_remembered: dict[Any, AliasInfo] = {}


def shard_sizes(value: Value) -> list[Collection[int]]:
    """For each dimension, the sizes that ranks hold of it."""
    return [local_sizes(n, splits) or () for n, splits in zip(value.shape, value.layout.splits)]


def local_bytes(value: Value) -> int:
    """On the first rank, which holds the most."""
    return math.prod(value.layout.largest_shape(value.shape)) * value.dtype.itemsize


def is_opaque(op: Op) -> bool:
    """Whether the op runs the user's own code, which may have state."""
    if isinstance(op, EagerOp):
        return True
    if isinstance(op.target, compat.OpOverload):
        return op.target.namespace != "aten"
    if isinstance(op.target, types.FunctionType):
        module = op.target.__module__
        return not module.startswith(("shardlang.rules", "shardlang.graph")) or module.endswith("registered")
    return op.target not in (torch.clone, torch.sum)


def is_view(op: Op) -> bool:
    """Whether the op's schema lets it return its input's memory."""
    return isinstance(op.target, compat.OpOverload) and any(r.alias_info for r in compat.schema(op.target).returns)


def alias_info(op: Op) -> AliasInfo:
    """Found by probing the first rank's call on meta tensors. A device's own kernel may save other tensors."""
    if isinstance(op, Route) and op.outputs[0].requires_grad:
        # It keeps the rows that it has sorted, and not the tokens.
        saved = hinted(op).saved_bytes(dict.fromkeys(op.outputs[0].layout.mesh.axes, 0))
        return AliasInfo((None,), tuple(range(2, len(op.inputs))), (), saved, tuple(sizes_in(op)))
    if is_opaque(op):
        return _keeping_inputs(op)
    tensors = tuple((structure(v.shape), v.layout, v.dtype, v.requires_grad) for v in op.inputs)
    key = (op.target, _hashable(op.args), _hashable(op.kwargs), tensors)
    if key not in _remembered:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _probe_at_hints(op)
    return _remembered[key]


def escaping(graph: Graph) -> set[Value]:
    """The values whose memory the caller may get, and write into."""
    return _with_aliased(graph, set(graph.outputs))


def writable(graph: Graph) -> set[Value]:
    """Those that escape, and those that the user's own kernels get: a backward may write into what it saved."""
    kernels = [n for n in graph.nodes if isinstance(n, Op) and any(n.reaches) and is_opaque(n)]
    return _with_aliased(graph, {*graph.outputs, *(value for kernel in kernels for value in kernel.inputs)})


def _with_aliased(graph: Graph, found: set[Value]) -> set[Value]:
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs) and may_alias(node):
            found.update(node.inputs)
    return found


def may_alias(node: Node) -> bool:
    """Whether an output of the node may share the memory of an input."""
    if isinstance(node, EagerOp):
        return False
    if isinstance(node, Op):
        return is_opaque(node) or is_view(node) or any(index is not None for index in alias_info(node).views)
    return not isinstance(node, Reshard) or node.transfer.action in ("none", "keep_one")


def _hashable(args: Any) -> Any:
    if type(args) in (tuple, list):
        return tuple([_hashable(arg) for arg in args])
    return args.shape if isinstance(args, torch.Tensor) else structure(args)


def _keeping_inputs(op: Op) -> AliasInfo:
    differentiable = any(value.requires_grad for value in op.outputs)
    return AliasInfo((None,) * len(op.outputs), tuple(range(len(op.inputs))) if differentiable else ())


def _probe_at_hints(op: Op) -> AliasInfo:
    """With symbolic sizes, the answer holds for as long as the same local sizes are 0, and the same are 1."""
    if not (sizes := sizes_in(op)):
        return _probe(op)
    for value in (*op.inputs, *op.outputs):
        for n in value.layout.largest_shape(value.shape):
            as_dimension(n)
    return attrs.evolve(_probe(hinted(op)), sizes=tuple(sizes))


def _probe(op: Op) -> AliasInfo:
    if op.name in ATTENTION:
        # On the meta device it would keep its scores, which the fused kernels do not.
        return attrs.evolve(_keeping_inputs(op), saved_outputs=(0,) * op.outputs[0].requires_grad)
    first = dict.fromkeys(op.outputs[0].layout.mesh.axes, 0)
    saved: list[torch.Tensor] = []

    def example(arg: Any) -> Any:
        if isinstance(arg, PerRank):
            arg = arg.at(first)
        if isinstance(arg, torch.Tensor):
            return arg.to(probing.META)
        return inputs[arg.index] if isinstance(arg, Ref) else arg

    if not op.inputs:
        return _keeping_inputs(op)
    with probing.isolated(pack=saved.append):
        inputs = [
            probing.meta_tensor(v.layout.largest_shape(v.shape), v.dtype).requires_grad_(v.requires_grad)
            for v in op.inputs
        ]
        try:
            returned = probing.call(op.target, op.args, dict(op.kwargs), example)
        except Exception:
            # Some kernels reject an empty shard, which a rank then skips.
            return _keeping_inputs(op)
    outputs = [returned] if op.picks is None else [returned[pick] for pick in op.picks]
    storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in saved)}
    kept = [
        tuple(i for i, t in enumerate(ts) if storages.pop(id(t.untyped_storage()), None) is not None)
        for ts in (inputs, outputs)
    ]
    views = tuple(probing.aliased_input(out, inputs) for out in outputs)
    return AliasInfo(views, kept[0], kept[1], sum(storage.nbytes() for storage in storages.values()))
