"""Finds a module's loss, and works out from its graph how the losses of microbatches add up to that of the batch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import compat
from shardlang.api.shard_fn import shard_fn
from shardlang.cache.trace_call import RankTrace
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.flow import computed_from
from shardlang.graph.nodes import Graph, Node, Op, Ref, Reshard, Value
from shardlang.modules.parallelize import parallelize
from shardlang.planner.abstract import meta_copy
from shardlang.planner.batches import GlobalBatch
from shardlang.planner.row_coupling import depends_on_row_numbers, mixes_rows, reads_the_batch
from shardlang.rules.factoring import named
from shardlang.runtime.mesh import Mesh

_SAME_ELEMENTS = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "alias"}
_SAME_ELEMENTS |= {"to", "_to_copy"}
_BY_LABEL = {"cross_entropy_loss", "nll_loss", "nll_loss_nd"}
_REDUCTIONS = {1: "mean", 2: "sum"}


@attrs.frozen
class Labels:
    """A mean over the elements of an argument that are not `ignored`, from column `start` on."""

    argument: str
    ignored: int
    start: int


Reduction = str | Labels | None
"""How a loss depends on rows: "mean", "sum", a mean over `Labels`, or None if microbatches do not add up to it."""


@attrs.frozen
class Loss:
    path: tuple[str | int, ...]
    """The keys, indices or attributes that lead from the module's result to a tensor."""
    code: str
    """The same path, as Python."""
    is_scalar: bool
    """If not, the module has no loss of its own, and the mean square of that tensor stands in for the user's."""
    reduction: Reduction = None

    def of(self, result: Any) -> torch.Tensor:
        for key in self.path:
            result = getattr(result, key) if isinstance(key, str) and hasattr(result, key) else result[key]
        return result if self.is_scalar else result.float().square().mean()


def find_loss(module: nn.Module, batch: GlobalBatch) -> Loss:
    loss, whole = _traced(module, batch, 1)
    if batch.rows == 1 or not (reduction := _Reductions(whole.checked, batch)).kind or reads_the_batch(whole, batch):
        return loss
    try:
        one_row = _traced(module, batch, batch.rows)[1].checked
    except (RuntimeError, IndexError, ValueError, ShardTypeError):
        # The module needs several rows, as one does that compares pairs.
        return loss
    other = _Reductions(one_row, batch)
    adds_up = (
        (other.kind, [n * batch.rows for n in other.terms]) == (reduction.kind, reduction.terms)
        and not depends_on_row_numbers(whole.checked, one_row, batch)
        and not mixes_rows(_traced(module, batch, 1, ranks=2)[1].checked)
    )
    return attrs.evolve(loss, reduction=reduction.kind) if adds_up else loss


def _traced(module: nn.Module, batch: GlobalBatch, microbatches: int, ranks: int = 1) -> tuple[Loss, RankTrace]:
    """The trace from the tensors that have rows, in order, to the loss."""
    mesh, arguments, found = Mesh.abstract({"dp": ranks}), batch.part(microbatches), []
    model = parallelize(meta_copy(module), inputs=batch.inputs(mesh.shape), mesh=mesh)

    def loss(*tensors: torch.Tensor) -> torch.Tensor:
        result = batch.call(model, arguments | dict(zip(batch.split, tensors)))
        found.append(_located(result, type(module).__name__))
        return found[-1].of(result)

    with mesh:
        entry, *_ = shard_fn(loss).look_up(tuple(arguments[name].detach() for name in batch.split), {}, runs=False)
    return found[-1], entry.traces[0]


def _located(result: Any, name: str) -> Loss:
    """The result that is called "loss", or else the first scalar with a gradient, or else the first tensor with one."""

    def within(x: Any, path: tuple[str | int, ...], code: str) -> list[Loss]:
        if isinstance(x, torch.Tensor):
            return [Loss(path, code, x.ndim == 0)] * x.requires_grad
        fields = x if isinstance(x, Mapping) else dict(enumerate(x)) if isinstance(x, tuple | list) else None
        found = []
        for key, value in (getattr(x, "__dict__", {}) if fields is None else fields).items():
            is_attribute = isinstance(key, str) and key.isidentifier() and getattr(x, key, None) is value
            found += within(value, (*path, key), f"{code}.{key}" if is_attribute else f"{code}[{key!r}]")
        return found

    if not (losses := within(result, (), "")):
        what = f"No result of {name} has a gradient, so there is no training step to plan."
        raise refuse(what, "Some of its parameters must require one.")
    first = min(losses, key=lambda loss: (not loss.is_scalar, loss.path[-1:] != ("loss",)))
    scalars = [loss.code for loss in losses if loss.is_scalar]
    if len(scalars) > 1 and isinstance(first.path[-1], str) and first.path[-1] != "loss":
        what = f"{name} returns several scalars with a gradient: {', '.join(scalars)}."
        raise refuse(what, 'Call the one to train on "loss", or return it alone.')
    return first


class _Reductions:
    """Follows a scalar back to the ops that reduce over the rows."""

    def __init__(self, graph: Graph, batch: GlobalBatch) -> None:
        self._producers = {value: node for node in graph.nodes for value in node.outputs}
        self._arguments = dict(zip(graph.inputs, batch.split))
        self._from_batch = computed_from(graph.nodes, self._arguments)
        self.terms: list[int] = []
        """How many elements each of those ops reduces."""
        self.kind = self.of(graph.outputs[0])

    def of(self, scalar: Value) -> Reduction:
        node = self._producers.get(scalar)
        if isinstance(node, Reshard):
            return self.of(node.inputs[0])
        if not isinstance(node, Op):
            return None
        operands = [value for value in node.inputs if value in self._from_batch]
        if any(value.shape for value in operands):
            self.terms.append(max(math.prod(value.shape) for value in operands))
            return self._of_op(node)
        found = {self.of(value) for value in operands}
        reduction = found.pop() if len(found) == 1 else None
        if node.name in ("add", "sub"):
            # Each microbatch adds a term that does not depend on the batch, and a mean's shares add up to 1.
            return None if reduction == "sum" and len(operands) < 2 else reduction
        if node.name in ("mul", "div") and len(node.inputs) == 1 and node.args[0] == Ref(0):
            return reduction
        return reduction if node.name in (*_SAME_ELEMENTS, "neg") else None

    def _of_op(self, op: Op) -> Reduction:
        if op.name in ("mean", "sum"):
            return op.name
        given = _arguments(op)
        reduction = _REDUCTIONS.get(given.get("reduction", 0))
        if reduction != "mean" or op.name not in _BY_LABEL:
            return reduction
        target = op.inputs[given["target"].index]
        if target.dtype.is_floating_point:
            return reduction
        return None if given["weight"] is not None else self._labels(target, given["ignore_index"])

    def _labels(self, value: Value, ignored: int) -> Labels | None:
        start = 0
        while value not in self._arguments:
            node = self._producers.get(value)
            if node is None or len(node.inputs) != 1:
                return None
            given = _arguments(node)
            name, value = getattr(node, "name", "alias"), node.inputs[0]
            is_column = name == "slice" and len(value.shape) == 2 and given["dim"] in (1, -1)
            if is_column and (given["start"] or 0) >= 0 and node.outputs[0].shape[1] + given["start"] == value.shape[1]:
                start += given["start"]
            elif name in ("pad", "constant_pad_nd"):
                if given["value"] != ignored or given["pad"][0] or len(given["pad"]) > 2 or given["pad"][1] < 0:
                    return None
            elif name not in _SAME_ELEMENTS or (start and node.outputs[0].shape != value.shape):
                return None
        return Labels(self._arguments[value], ignored, start)


def _arguments(node: Node) -> dict[str, Any]:
    """The arguments of a PyTorch op by name, with their defaults."""
    if not isinstance(node, Op) or not isinstance(node.target, compat.OpOverload):
        return {}
    return vars(named(node.target, node.args, dict(node.kwargs)))
