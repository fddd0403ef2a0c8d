"""Constant folding, so that a function may read tensors such as `torch.arange(n)` while it is traced.

A constant is computed only when it is read. Its ops stay in the graph either way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.graph.nodes import Value, map_args
from shardlang.language.sizes import Size, Template, sizes_in
from shardlang.rules.table import ops_named
from shardlang.tracing.call_hook import unobserved

_READ_NOTHING = frozenset(ops_named("zeros_like ones_like full_like new_zeros new_ones new_full fill zero"))


def tensors_in(*trees: Any) -> list[Any]:
    """The tensors among an op's arguments or results."""
    leaves: list[Any] = []
    map_args(leaves.append, [list(tree.values()) if isinstance(tree, dict) else tree for tree in trees])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def with_leaves(change: Callable[[Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return map_args(change, tuple(args)), {name: map_args(change, arg) for name, arg in kwargs.items()}


@attrs.frozen(eq=False)
class _DeferredCall:
    """A deferred call on whole tensors, with a `Value` in place of each tensor argument."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    first: int = 0
    """Which of the call's results is the first of `outputs`."""


def _value(arg: Any) -> Any:
    return arg.value if isinstance(arg, torch.Tensor) else arg  # type: ignore[attr-defined]


def _on_blank(op: Any, shape: Sequence[int], dtype: Any, device: Any, /, *args: Any, **kwargs: Any) -> Any:
    return op(torch.empty(shape, dtype=dtype, device=device), *args, **kwargs)


class Constants:
    """The values of one trace that depend on no input, no random op and no rank."""

    def __init__(self) -> None:
        self._calls: dict[Value, _DeferredCall] = {}

    def __contains__(self, tensor: Any) -> bool:
        return getattr(tensor, "value", None) in self._calls

    def note_literal(self, value: Value, tensor: torch.Tensor) -> None:
        self._calls[value] = _DeferredCall(tensor.clone, (), {}, (), (value,))

    def note_copy(self, value: Value, source: Value) -> None:
        if source in self._calls:
            self._calls[value] = _DeferredCall(lambda tensor: tensor, (source,), {}, (source,), (value,))

    def note(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], returned: Any, index: int = 0) -> None:
        """Records a non-mutating aten op, if all its operands are constants.

        `returned` holds the op's results from number `index` on.
        """
        function = op
        if op.overloadpacket in _READ_NOTHING:
            like, args = args[0], args[1:]
            function = functools.partial(_on_blank, op, tuple(like.shape), like.dtype, like.device)
        elif args and isinstance(args[0], torch.Tensor) and args[0] not in self:
            return
        tensors = tensors_in(args, kwargs)
        undefined = torch.Tag.nondeterministic_seeded in op.tags or "empty" in compat.op_name(op)
        if undefined or not all(tensor in self for tensor in tensors):
            return
        inputs, outputs = (tuple(tensor.value for tensor in group) for group in (tensors, tensors_in(returned)))
        args, kwargs = with_leaves(_value, args, kwargs)
        deferred = _DeferredCall(function, tuple(args), kwargs, inputs, outputs, index)
        for value in outputs:
            self._calls.setdefault(value, deferred)

    def compute(self, value: Value, number: Callable[[Size], int] = int) -> torch.Tensor:
        """Computes a constant as a whole tensor. The caller must have switched tracing off.

        `number` gives the value of each symbolic size. By default they are pinned.
        """
        known: dict[Value, torch.Tensor] = {}

        def fill(arg: Any) -> Any:
            return known[arg] if isinstance(arg, Value) else arg

        todo = [value]
        while todo:
            deferred = self._calls[todo[-1]]
            if missing := [needed for needed in deferred.inputs if needed not in known]:
                todo += missing
            elif todo.pop() not in known:
                call: Any = deferred.function, *with_leaves(fill, deferred.args, deferred.kwargs)
                function, args, kwargs = Template(call).map(number)
                results = zip(deferred.outputs, tensors_in(function(*args, **kwargs))[deferred.first :])
                # Under autocast, the traced op may have had another dtype.
                known.update({output: tensor.to(output.dtype) for output, tensor in results})
        return known[value]

    def _sizes_behind(self, value: Value) -> list[Size]:
        calls, todo = dict[Any, None](), [value]
        while todo:
            if (deferred := self._calls[todo.pop()]) not in calls:
                calls[deferred] = None
                todo += deferred.inputs
        return sizes_in(list(calls))

    def _as_size(self, value: Value) -> Size | None:
        """An integer or a truth value that follows from symbolic sizes, such as `(positions.diff() == 1).all()`.

        It is computed again for each new set of sizes, so reading it pins none of them.
        """
        is_scalar = not value.dtype.is_floating_point and not value.dtype.is_complex and math.prod(value.shape) == 1
        if not is_scalar or not (sizes := self._sizes_behind(value)):
            return None

        def compute(values: Any) -> int:
            with compat.plain_eager():
                return int(self.compute(value, lambda size: size.at(values)))

        return sizes[0].env.computed(sizes, compute)

    @unobserved
    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls a function on the real values of its tensor arguments, which are all constants."""
        args, kwargs = with_leaves(_value, args, kwargs)

        def real(arg: Any) -> Any:
            if not isinstance(arg, Value):
                return int(arg) if type(arg) is Size else arg
            size = self._as_size(arg)
            if size is None:
                return self.compute(arg)
            number = size != 0 if arg.dtype == torch.bool else int(size)
            return torch.full(arg.shape, number, dtype=arg.dtype, device=arg.device)

        if (
            function is torch.Tensor.item
            and args[0].dtype != torch.bool
            and (size := self._as_size(args[0])) is not None
        ):
            return size
        with compat.plain_eager():
            args, kwargs = with_leaves(real, args, kwargs)
            return function(*args, **kwargs)
