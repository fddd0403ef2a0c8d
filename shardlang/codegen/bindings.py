"""Finds the `torch.*` function behind an aten op, which is quicker to call than the op itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.graph.nodes import Op, Ref, map_args
from shardlang.graph.per_rank import PerRank

_found: dict[Any, Callable[..., Any]] = {}


class _Reached(Exception):
    pass


class _Intercept(compat.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: arg for name, arg in (kwargs or {}).items() if name != "pin_memory" or arg}
        raise _Reached(op, map_args(lambda a: id(a) if isinstance(a, torch.Tensor) else repr(a), args), repr(kwargs))


def _arrives_as(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        with compat.below_autograd(), _Intercept():
            function(*args, **kwargs)
    except _Reached as reached:
        return reached.args
    except Exception:
        return None


def binding(node: Op) -> Callable[..., Any]:
    """A function that, on trial, makes exactly the node's call. Bindings and schemas do not always agree."""
    op = node.target
    if not isinstance(op, compat.OpOverload) or op.namespace != "aten":
        return op

    def pattern(arg: Any) -> Any:
        return ("tensor", bool(node.inputs[arg.index].shape)) if isinstance(arg, Ref) else type(arg)

    key = (op, repr(map_args(pattern, node.args)), tuple((name, type(arg)) for name, arg in node.kwargs))
    if key not in _found:
        with compat.plain_eager():
            _found[key] = _try_bindings(op, node)
    return _found[key]


def _try_bindings(op: Any, node: Op) -> Callable[..., Any]:
    tensors = [torch.empty((1,) * len(value.shape), dtype=value.dtype, device="meta") for value in node.inputs]

    def fill(arg: Any) -> Any:
        return tensors[arg.index] if isinstance(arg, Ref) else 2 if isinstance(arg, PerRank) else arg

    args, kwargs = map_args(fill, node.args), {name: map_args(fill, arg) for name, arg in node.kwargs}
    wanted = _arrives_as(op, args, kwargs)
    for module in compat.BINDING_MODULES:
        function = getattr(module, compat.op_name(op), None)
        if wanted and callable(function) and _arrives_as(function, args, kwargs) == wanted:
            return function
    return op
