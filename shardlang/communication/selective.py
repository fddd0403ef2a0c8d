"""What a selective checkpoint keeps from forward, and how recomputation uses it in place of running a node again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch.autograd.graph import get_gradient_edge

from shardlang import compat
from shardlang.communication.autograd_functions import Runner, Wait
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.local_transfer import check_first_order
from shardlang.communication.regather import check_unchanged, version_of


class Kept:
    """What one rank keeps of one call of a region. The region's autograd node holds `tensors` between the phases."""

    def __init__(self) -> None:
        self.tensors: Any = []
        self.recomputing = False
        self.results: dict[int, list[Any]] = {}
        """For each kept node and each of its results, an index into `tensors`, or its shape, dtype and device."""
        self.graphs: dict[int, tuple[OpGraph, list[int]]] = {}
        """For each kept op, its backward and the tensors that this needs beside the op's inputs."""

    def slot(self, number: int, *needed: bool) -> Slot:
        return Slot(self, number, needed)

    def add(self, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor.detach())
        return len(self.tensors) - 1


@attrs.frozen(eq=False)
class Slot:
    """The place of one node's results."""

    kept: Kept
    number: int
    needed: tuple[bool, ...]
    """For each result, whether recomputation reads its numbers. If not, zeros that take no memory stand in for it."""

    def store(self, results: Tensors) -> None:
        self.kept.results[self.number] = [
            self.kept.add(x) if needed else (x.shape, x.dtype, x.device) for x, needed in zip(results, self.needed)
        ]

    def load(self) -> Tensors:
        return [
            (self.kept.tensors[entry] if type(entry) is int else _zeros(*entry)).detach()
            for entry in self.kept.results[self.number]
        ]

    def op(self, function: Any, differentiable: Sequence[bool], rng: Any, *inputs: torch.Tensor) -> Tensors:
        """Runs a generated function of one op in forward only. `differentiable` has a flag for each input."""
        kept = self.kept
        if kept.recomputing:
            graph, others = kept.graphs[self.number]
            return _KeptOp.apply(graph, self.load(), [kept.tensors[index] for index in others], *inputs)
        graph = OpGraph()
        results, saved = graph.run(functools.partial(function, rng), inputs, differentiable)
        kept.graphs[self.number] = graph, [kept.add(tensor) for tensor in saved]
        self.store(results)
        return results


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


@functools.cache
def keeping(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a reshard's autograd function. Each rank then passes its `Slot` in front of its tensors."""

    @functools.wraps(function)
    def step(forward: Runner, backward: Runner | None, *args: Any) -> Any:
        slots, tensors = [arg for arg in args if type(arg) is Slot], [arg for arg in args if type(arg) is not Slot]
        return function(_KeepingRunner(forward, slots), backward, *tensors)

    return step


class _KeepingRunner(Runner):
    def __init__(self, runner: Runner, slots: Sequence[Slot]) -> None:
        super().__init__(runner.buckets)
        self.runner, self.slots, self.recomputing = runner, slots, slots[0].kept.recomputing

    def __call__(self, tensors: Tensors) -> Tensors:
        return self._loaded() if self.recomputing else self._stored(self.runner(tensors))

    def start(self, tensors: Tensors) -> Wait:
        if self.recomputing:
            return self._loaded
        wait = self.runner.start(tensors)
        return lambda: self._stored(wait())

    def _loaded(self) -> Tensors:
        return [result for slot in self.slots for result in slot.load()]

    def _stored(self, results: Tensors) -> Tensors:
        for slot, (_, own) in zip(self.slots, self.by_rank(results)):
            slot.store(own)
        return results


class _SavedTensors:
    """Saved-tensor hooks for one op. They note which of its inputs it saves, and hold no tensor between the phases."""

    def __init__(self) -> None:
        self.inputs: dict[int, torch.Tensor] = {}
        self.others: list[torch.Tensor] = []
        self.strides: dict[int, tuple[int, ...]] = {}
        """Those of each input that is saved."""
        self.versions: list[int] = []
        """Those of `others`, since autograd does not check what passes through hooks."""

    def pack(self, tensor: torch.Tensor) -> Any:
        if found := [index for index, x in self.inputs.items() if _lies_in(tensor, x)]:
            x = self.inputs[index := max(found, key=lambda index: self.inputs[index].numel())]
            self.strides[index] = x.stride()
            return index, tensor.shape, tensor.stride(), tensor.storage_offset() - x.storage_offset()
        self.others.append(tensor.detach())
        self.versions.append(version_of(tensor))
        return len(self.others) - 1

    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is int:
            return self.others[packed]
        index, shape, stride, offset = packed
        x = self.inputs[index]
        # Some kernels lay out their results differently when gradients are on.
        if x.stride() != self.strides[index]:
            x = x.new_empty_strided(x.shape, self.strides[index]).copy_(x)
        if offset:
            return x.as_strided(shape, stride, x.storage_offset() + offset)
        return x if (x.shape, x.stride()) == (shape, stride) else x.as_strided(shape, stride)


def _lies_in(view: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether `view` can be made from `x` by its shape, strides and offset alone."""
    if view.layout != torch.strided or not compat.same_storage(view, x):
        return False
    forms = [(t.dtype, t.is_conj(), t.is_neg()) for t in (view, x)]
    if offset := view.storage_offset() - x.storage_offset():
        last = offset + sum((n - 1) * stride for n, stride in zip(view.shape, view.stride()))
        return forms[0] == forms[1] and type(x) is torch.Tensor and x.is_contiguous() and 0 < offset <= last < x.numel()
    # The compiler loses the offset of a view in `as_strided`.
    exact = type(x) is torch.Tensor or not x.storage_offset() or (x.shape, x.stride()) == (view.shape, view.stride())
    return forms[0] == forms[1] and exact


class OpGraph:
    """The autograd nodes that one op made in forward, cut off from the ops around it."""

    def __init__(self) -> None:
        self.saved = _SavedTensors()
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        """The gradient edge of each, or None."""

    def run(self, function: Any, inputs: Tensors, differentiable: Sequence[bool]) -> tuple[Tensors, Tensors]:
        """The op's results, and what it saves for backward apart from its inputs."""
        saved, given = self.saved, [x.detach() for x in inputs]
        saved.inputs = dict(enumerate(given))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
            anchor = given[0].new_empty(0, dtype=torch.float32).requires_grad_()
            given = [_Tap.apply(anchor, x) if flag else x for x, flag in zip(given, differentiable)]
            results = function(*given)
            self.inputs, self.outputs = (
                [get_gradient_edge(x) if x.requires_grad else None for x in tensors] for tensors in (given, results)
            )
        others, saved.inputs, saved.others = saved.others, {}, []
        for tensor, version in zip(others, saved.versions):
            check_unchanged(tensor, version)
        return [result.detach() for result in results], others

    def backward(self, inputs: Tensors, others: Tensors, gradients: Tensors, wanted: Sequence[bool]) -> list[Any]:
        """The gradient of each input that is `wanted`. `inputs` are those that the op saved."""
        saved = self.saved
        saved.inputs, saved.others = dict(zip(saved.strides, inputs)), list(others)
        roots, seeds = zip(*[(edge, g) for edge, g in zip(self.outputs, gradients) if edge is not None])
        edges = [edge if flag else None for edge, flag in zip(self.inputs, wanted)]
        try:
            asked = [edge for edge in edges if edge is not None]
            found = iter(torch.autograd.grad(roots, asked, seeds, retain_graph=True, allow_unused=True))
        finally:
            saved.inputs, saved.others = {}, []
        return [None if edge is None else next(found) for edge in edges]


def as_one_node(function: Callable[..., Tensors], inputs: Tensors) -> Tensors:
    """`function(*inputs)`, with one autograd node in the place of all that it makes."""
    graph = OpGraph()
    results, others = graph.run(function, inputs, [x.requires_grad for x in inputs])
    return _KeptOp.apply(graph, results, others, *inputs)


class _Tap(torch.autograd.Function):
    """Gives a tensor a gradient edge. Making it a leaf would do that too, but would keep its memory."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


class _KeptOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: OpGraph, results: Tensors, others: Tensors, *inputs: torch.Tensor) -> Any:
        ctx.graph = graph
        ctx.save_for_backward(*(inputs[index] for index in graph.saved.strides), *others)
        ctx.mark_non_differentiable(*(result for result, edge in zip(results, graph.outputs) if edge is None))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        graph, tensors = ctx.graph, [tensor.detach() for tensor in ctx.saved_tensors]
        check_first_order()
        count = len(graph.saved.strides)
        return None, None, None, *graph.backward(tensors[:count], tensors[count:], gradients, ctx.needs_input_grad[3:])
