"""Reports each Python call that the traced function makes, and none that the tracer makes for it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
Listener = Callable[[FrameType, str, Any], None]
"""Takes the events of `sys.setprofile`."""


class _Installed(threading.local):
    hook: CallHook | None = None


_installed = _Installed()


class CallHook:
    """Within this, the thread's calls and returns go to a listener, and still to a profiler that was installed."""

    def __init__(self, listener: Listener) -> None:
        self.lost = False
        """Whether something else took the hook's place meanwhile, so that the listener missed calls."""
        self.paused = False
        self.get: Callable[[], Any]
        self.set: Callable[[Any], None]
        profiler: Any = sys.getprofile()
        if profiler is None or callable(profiler):
            self.get, self.set = sys.getprofile, sys.setprofile
            self.function = listener if profiler is None else functools.partial(_both, profiler, listener)
        else:
            # A profiler written in C, such as PyTorch's, cannot be put back. So the debugger's hook is borrowed.
            self.get, self.set = sys.gettrace, sys.settrace
            self.function = functools.partial(_as_trace_function, listener)
        self.outer = self.get()

    def __enter__(self) -> None:
        self._enclosing, _installed.hook = _installed.hook, self
        self.set(self.function)

    def __exit__(self, *_: Any) -> None:
        _installed.hook = self._enclosing
        if self.get() is self.function:
            self.set(self.outer)
        else:
            self.lost = True


def _both(first: Listener, second: Listener, frame: FrameType, event: str, argument: Any) -> None:
    first(frame, event, argument)
    second(frame, event, argument)


def _as_trace_function(listener: Listener, frame: FrameType, event: str, argument: Any) -> Any:
    frame.f_trace_lines = False
    listener(frame, event, argument)
    return functools.partial(_as_trace_function, listener)


def unobserved(function: _Function) -> _Function:
    """Runs a part of the tracer without the hook, which would slow it several times over."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        hook = _installed.hook
        if hook is None or hook.get() is not hook.function:
            return function(*args, **kwargs)
        hook.set(hook.outer)
        hook.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            hook.paused = False
            if hook.get() is hook.outer:
                hook.set(hook.function)

    return cast(_Function, call)


def observed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the user's function from such a part, with the hook back in place."""
    hook = _installed.hook
    if hook is None or not hook.paused:
        return function(*args, **kwargs)
    hook.paused = False
    hook.set(hook.function)
    try:
        return function(*args, **kwargs)
    finally:
        if hook.get() is hook.function:
            hook.set(hook.outer)
        else:
            hook.lost = True
        hook.paused = True
