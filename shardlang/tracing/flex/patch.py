"""Sends the calls of `flex_attention` and `create_block_mask` to their stand-ins while a trace runs.

Users import these by name, and wrap them in `torch.compile`. So each function stays the same object, with other code.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.attention import flex_attention as flex

from shardlang.tracing.builder import Trace
from shardlang.tracing.flex import stand_ins

_STAND_INS: dict[Any, Any] = {
    flex.flex_attention: stand_ins.flex_attention,
    flex.create_block_mask: stand_ins.create_block_mask,
}
REDIRECTED = tuple(_STAND_INS)


def _replacement(*args: Any, redirect: Any, **kwargs: Any) -> Any:
    """Its code runs with PyTorch's globals, so it gets what it needs as a default."""
    return redirect(*args, **kwargs)


def _redirect(traced: Callable[[], Trace | None], real: Any, stand_in: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = traced()
    return real(*args, **kwargs) if trace is None else stand_in(trace, *args, **kwargs)


@contextlib.contextmanager
def redirected(traced: Callable[[], Trace | None]) -> Iterator[None]:
    """`traced` gives the calling thread's trace. Without one, the functions do what they did."""
    before = [(function, function.__code__, function.__kwdefaults__) for function in _STAND_INS]
    for function, code, defaults in before:
        real = types.FunctionType(code, function.__globals__, argdefs=function.__defaults__)
        real.__kwdefaults__ = defaults
        redirect = functools.partial(_redirect, traced, real, _STAND_INS[function])
        function.__kwdefaults__, function.__code__ = {**(defaults or {}), "redirect": redirect}, _replacement.__code__
    try:
        yield
    finally:
        for function, code, defaults in before:
            function.__code__, function.__kwdefaults__ = code, defaults
