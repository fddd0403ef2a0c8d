"""Answers `torch.compiler.is_compiling()` for code that is being traced.

Libraries ask it before a shortcut that reads a tensor's values, such as dropping a mask that hides nothing. The
first answer is no, which keeps the shortcuts that can be traced. If the trace is then refused, the answer is yes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from shardlang.errors import ShardTypeError

_T = TypeVar("_T")
_real = torch.compiler.is_compiling
_lock = threading.Lock()
_tracing_threads = 0


class _Thread(threading.local):
    answer = False
    asked = False


_thread = _Thread()


def _is_compiling() -> bool:
    _thread.asked = True
    return _thread.answer or _real()


@contextlib.contextmanager
def _answering(answer: bool) -> Iterator[None]:
    global _tracing_threads
    with _lock:
        _tracing_threads += 1
        torch.compiler.is_compiling = _is_compiling
    _thread.answer, _thread.asked = answer, False
    try:
        yield
    finally:
        _thread.answer = False
        with _lock:
            _tracing_threads -= 1
            if not _tracing_threads:
                torch.compiler.is_compiling = _real


def retry_as_compiling(trace: Callable[[], _T]) -> _T:
    """The result of `trace`, which is run a second time only if it asked the question and was refused."""
    try:
        with _answering(False):
            return trace()
    except ShardTypeError:
        if not _thread.asked:
            raise
    with _answering(True):
        return trace()
