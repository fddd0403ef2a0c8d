"""Runs any op as a `shard_fn` of that one op, so that it follows the same rules.

A `shard_fn` is pure. So the op works on writable stand-ins of its operands, the trace reports what it wrote and which
results are views, and those effects are then applied to the real operands.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang import trees
from shardlang.api.shard_fn import ShardFn, builtin
from shardlang.eager.views import View, write
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.retyping import convert
from shardlang.tracing.tracer import Tracer

Strides = tuple[int, ...] | None


@attrs.frozen
class _Result:
    """Stands for a tensor among the op's results: one of the call's outputs, or else the operand `base` itself."""

    output: int | None
    base: int | None = None
    """The operand whose memory it would share on one device."""
    strides: Strides = None


@attrs.frozen
class _Effect:
    """What the op did to an operand: it wrote new contents, or with `rebinds` made it another tensor."""

    operand: int
    result: _Result
    rebinds: bool


def _strides(x: torch.Tensor) -> Strides:
    if isinstance(x, Sharded):
        return x.own_strides
    return None if x.layout is not torch.strided or x.is_contiguous() else x.stride()


class _OneOp:
    """One run of an op inside a trace, on operands that it may write."""

    def __init__(self, trace: Trace, call: Callable[..., Any], given: Any, strides: Sequence[Strides], copies: bool):
        self.trace, self.operands, self.outputs = trace, list[Tracer](), list[Tracer]()

        def writable(leaf: Any) -> Any:
            if not isinstance(leaf, Tracer):
                return leaf
            value = (leaf.clone() if copies else leaf).value  # type: ignore[attr-defined]
            self.operands.append(Tracer.of(trace, value, strides[len(self.operands)]))
            return self.operands[-1]

        args, kwargs = trees.map_leaves(writable, given)
        layouts = [leaf.sharding for leaf in trees.leaves(given) if isinstance(leaf, Tracer)]
        self.before = [(x.memory, x.views, layout) for x, layout in zip(self.operands, layouts)]
        self.returned = call(*args, **kwargs)

    def overwrites_saved_tensors(self) -> bool:
        """Whether it writes with a gradient. Backward may then need an operand as it was, so it must run on copies."""
        return any(memory.writes and memory.value.requires_grad for memory, _, _ in self.before)

    def output(self, x: Tracer, layout: Layout, subject: str) -> _Result:
        self.outputs.append(Tracer.of(self.trace, convert(self.trace, x.value, layout, subject)))
        base = next((index for index, (memory, _, _) in enumerate(self.before) if memory is x.memory), None)
        return _Result(len(self.outputs) - 1, base, None if x.is_contiguous() else x.strides)

    def effects(self, name: str) -> list[_Effect]:
        found = []
        for index, (x, (memory, views, layout)) in enumerate(zip(self.operands, self.before)):
            if x.memory is not memory or x.views is not views:
                found.append(_Effect(index, self.output(x, x.sharding, f"the result of {name}"), True))
            elif memory.writes:
                if pieces := set(x.sharding.axes("V")) - set(layout.axes("V")):
                    what = f"{name} writes a value that is {x.sharding.type_on(pieces)} into one that all ranks share."
                    raise refuse(what, "Use the op's out-of-place form, or combine the pieces first.")
                found.append(_Effect(index, self.output(x, layout, f"the tensor that {name} writes"), False))
        return found

    def result(self, name: str, keeps_pending: bool, leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):
            return leaf
        if (same := next((index for index, x in enumerate(self.operands) if x is leaf), None)) is not None:
            return _Result(None, same)
        # An elementwise op or a view leaves an operand's sum pending. Any other sum is taken.
        keeps = keeps_pending or any(memory is leaf.memory for memory, _, _ in self.before)
        kept = {axis for _, _, layout in self.before for axis in layout.axes("P") if keeps}
        layout = leaf.sharding.with_kind(set(leaf.sharding.axes("P")) - kept, "I")
        if not keeps and not leaf.ndim:
            # So is a reduction to one number at a stage made whole, which `item()` can then read.
            layout = layout.with_kind(layout.axes("A"), "I")
        return self.output(leaf, layout, f"the result of {name}")


@functools.lru_cache(maxsize=2048)
def _shard_fn(function: Callable[..., Any], keeps_pending: bool) -> ShardFn:
    name = getattr(function, "__name__", "op")

    def one_op(args: Any, kwargs: Any, strides: Sequence[Strides]) -> Any:
        assert active.trace is not None
        run = _OneOp(active.trace, function, (args, kwargs), strides, copies=False)
        if run.overwrites_saved_tensors():
            run = _OneOp(active.trace, function, (args, kwargs), strides, copies=True)
        results = trees.map_leaves(functools.partial(run.result, name, keeps_pending), run.returned)
        return results, run.effects(name), run.outputs

    one_op.__name__ = one_op.__qualname__ = name
    return builtin(one_op, keeps_pending=True)


def traced(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], keeps_pending: bool = False) -> Any:
    """`keeps_pending` lets a result stay `P` where an operand is."""
    operands = [x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if any(isinstance(x, DTensor) for x in operands):
        advice = "Convert one with sl.from_dtensor or sl.to_dtensor, or do it inside a shard_fn."
        raise refuse(f"{getattr(function, '__name__', 'This op')} cannot mix a Sharded with a DTensor.", advice)
    shard_fn, call = _shard_fn(function, keeps_pending), (args, kwargs, tuple(map(_strides, operands)))
    results, effects, outputs = shard_fn(*call)

    def output(result: Any) -> Sharded:
        x = outputs[result.output]
        return x if result.strides is None else wrap(x.mesh, x.spec, x.shards, result.strides, join=False)

    for effect in effects:
        target = operands[effect.operand]
        if effect.rebinds:
            _rebind(target, output(effect.result), effect.result.base is not None)
        else:
            write(target, output(effect.result))

    def communicates() -> bool:
        return any(collective.phase == "forward" for collective in shard_fn.plan(*call).collectives)

    def rebuilt(index: int, result: Any) -> Any:
        if not isinstance(result, _Result):
            return result
        if result.output is None:
            return operands[result.base or 0]
        value = output(result)
        if result.base is not None:
            View(operands[result.base], function, args, kwargs, index, communicates).attach(value)
        return value

    numbers = itertools.count()
    return trees.map_leaves(lambda result: rebuilt(next(numbers), result), results)


def _rebind(target: torch.Tensor, new: Sharded, same_memory: bool) -> None:
    """Applies `resize_`, or an `out=` that resizes its tensor."""
    if not isinstance(target, Sharded):
        target.resize_(new.shape).copy_(new.full())
        return
    if same_memory and (target.view_of is not None or (target.requires_grad and target.is_leaf)):
        raise refuse("The shape of a view or of a parameter cannot be changed in place.", "Use the op without the _.")
    target.view_of, target.write_count = None, [target.writes + 1]
    target.become(new)
