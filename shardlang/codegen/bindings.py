"""Finds the `torch.*` function behind an aten op, which is quicker to call than the op itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.codegen.deferred_linear import DEFERRED_LINEARS, weight_gradient
from shardlang.graph import probing
from shardlang.graph.linears import DeferredLinear, WeightGradient
from shardlang.graph.nodes import Op, Ref, map_args
from shardlang.graph.per_rank import PerRank
from shardlang.language.sizes import Size

_found: dict[Any, Callable[..., Any]] = {}


def _dispatched_as(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op and the arguments with which a call reaches the dispatcher, in a form that can be compared."""
    if (reached := probing.first_dispatch(lambda: function(*args, **kwargs))) is None:
        return None
    op, op_args, op_kwargs = reached
    op_kwargs = {name: arg for name, arg in op_kwargs.items() if name != "pin_memory" or arg}
    return op, map_args(lambda arg: id(arg) if isinstance(arg, torch.Tensor) else repr(arg), op_args), repr(op_kwargs)


def binding(node: Op) -> Callable[..., Any]:
    """A function that makes exactly the node's call. It is probed, since bindings and schemas do not always agree."""
    op = node.target
    if isinstance(node, DeferredLinear | WeightGradient):
        return DEFERRED_LINEARS[op] if isinstance(node, DeferredLinear) else weight_gradient
    if not isinstance(op, compat.OpOverload) or op.namespace != "aten":
        return op

    def pattern(arg: Any) -> Any:
        return ("tensor", bool(node.inputs[arg.index].shape)) if isinstance(arg, Ref) else type(arg)

    key = (op, repr(map_args(pattern, node.args)), tuple((name, type(arg)) for name, arg in node.kwargs))
    if key not in _found:
        with probing.isolated():
            _found[key] = _probe_bindings(op, node)
    return _found[key]


def _probe_bindings(op: Any, node: Op) -> Callable[..., Any]:
    tensors = [probing.meta_tensor((1,) * len(value.shape), value.dtype) for value in node.inputs]

    def fill(arg: Any) -> Any:
        return tensors[arg.index] if isinstance(arg, Ref) else 2 if isinstance(arg, PerRank | Size) else arg

    args, kwargs = map_args(fill, node.args), {name: map_args(fill, arg) for name, arg in node.kwargs}
    wanted = _dispatched_as(op, args, kwargs)
    for module in compat.BINDING_MODULES:
        function = getattr(module, compat.op_name(op), None)
        if wanted and callable(function) and _dispatched_as(function, args, kwargs) == wanted:
            return function
    return op
