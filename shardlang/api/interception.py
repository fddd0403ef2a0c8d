"""A per-thread hook with which `shardlang.testing` replaces mesh-dependent calls by single-device references."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Interception(threading.local):
    handler: Callable[..., Any] | None = None
    """Called with the undecorated function, and then its arguments."""


interception = _Interception()


def interceptable(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if interception.handler is None:
            return function(*args, **kwargs)
        return interception.handler(function, *args, **kwargs)

    return cast(_Function, call)
