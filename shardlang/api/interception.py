"""A per-thread hook with which `shardlang.testing` replaces mesh-dependent calls by single-device references.

`sl.accumulate` uses it too, to plan calls or to put them off.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Interception(threading.local):
    handler: Callable[..., Any] | None = None
    """Called with the undecorated function, and then its arguments."""
    defer: Callable[..., Any] | None = None
    """Within `sl.accumulate`, this is given a call that has stages: its cache entry, its mesh and its tensors."""


interception = _Interception()


def interceptable(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if interception.handler is None:
            return function(*args, **kwargs)
        return interception.handler(function, *args, **kwargs)

    return cast(_Function, call)
