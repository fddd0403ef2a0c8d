"""Makes a refusal by a public function end at the user's line."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shardlang.errors import ShardTypeError, shorten_traceback

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except ShardTypeError as error:
            shorten_traceback(error)
            # Before Python 3.11, a bare `raise` would bring the long traceback back.
            raise error

    return cast(_Function, call)
