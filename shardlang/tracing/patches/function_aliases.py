"""Catches an autograd function that is called by an alias, as after `f = MyFunction.apply`, where `apply` is native.

No patch reaches such an alias. But `apply` reads the class's attributes: first its context class, and then `forward`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from shardlang import compat
from shardlang.tracing.builder import Trace
from shardlang.tracing.lifting import lift

_Apply = Callable[[Trace, Any, tuple[Any, ...], dict[str, Any]], Any]


class _Entering(threading.local):
    call: tuple[Any, bool] | None = None
    """The context of the call that has begun, and the caller's grad mode, which `forward` cannot see."""


_entering = _Entering()


def attribute_reader(traced: Callable[[], Trace | None], apply: _Apply) -> Callable[[Any, str], Any]:
    """A `__getattribute__` for the classes of autograd functions, which hands a call under trace to `apply`."""

    def read(cls: Any, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name not in (compat.CONTEXT_CLASS, "forward", "setup_context") or (trace := traced()) is None:
            return found
        if name == compat.CONTEXT_CLASS:
            return functools.partial(_begin, found)
        if name == "setup_context":
            return found if found is vars(compat.FunctionBase)[name].__func__ else lambda *_: None
        call, _entering.call = _entering.call, None
        return found if call is None else functools.partial(_forward, apply, trace, cls, *call)

    return read


def _begin(context_class: Any) -> Any:
    context = context_class()
    _entering.call = context, torch.is_grad_enabled()
    return context


def _forward(apply: _Apply, trace: Trace, cls: Any, ctx: Any, grad_enabled: bool, /, *args: Any, **kwargs: Any) -> Any:
    args = args[1:] if args and args[0] is ctx else args
    with torch.set_grad_enabled(grad_enabled):
        returned = apply(trace, cls, args, kwargs)
        flat = returned if isinstance(returned, tuple) else (returned,)
        results = [lift(trace, out) if isinstance(out, torch.Tensor) else out for out in flat]
    # The trace has the gradient. These marks make autograd pass the results on as they are.
    tensors = [out for out in results if isinstance(out, torch.Tensor)]
    ctx.mark_non_differentiable(*tensors)
    ctx.mark_dirty(*(out for out in tensors if any(out is arg for arg in args)))
    return tuple(results) if isinstance(returned, tuple) else results[0]
