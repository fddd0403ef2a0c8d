"""Answers `torch.compiler.is_compiling()` for code that is being traced.

Libraries ask it before a shortcut that reads a tensor's values, such as dropping a mask that hides nothing. The
first answer is no, which keeps the shortcuts that cost nothing. If the function then reads or is refused, it is yes,
except to the code that makes transformers' masks, where that would cost context parallelism a mask.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from shardlang.errors import ShardTypeError
from shardlang.tracing.builder import Trace
from shardlang.tracing.data_dependent.reads import Interrupt, makes_masks

_T = TypeVar("_T")
_function = torch.compiler.is_compiling
_real = types.FunctionType(_function.__code__, _function.__globals__)
_lock = threading.Lock()
_tracing_threads = 0
_CALLERS = 6
"""transformers asks through a few functions of its own."""


class _BetterToRead(Interrupt):
    """The function is to be traced again, with the answer no for the code that makes masks."""


class _Thread(threading.local):
    answer = False
    asked = False
    may_take_back = False
    masks_asked = False
    masks_may_read = False


_thread = _Thread()


def _is_compiling() -> bool:
    _thread.asked = True
    if _thread.answer and (_thread.may_take_back or _thread.masks_may_read) and _asked_for_a_mask():
        _thread.masks_asked = True
        return not _thread.masks_may_read
    return _thread.answer or _real()


def _asked_for_a_mask() -> bool:
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), _CALLERS)
    return any(makes_masks(frame.f_code.co_filename) for frame, _ in callers)


def _replacement(answer: Callable[[], bool] = _is_compiling) -> bool:
    """Its code runs with PyTorch's globals, so it gets what it needs as a default."""
    return answer()


@contextlib.contextmanager
def _answering(answer: bool) -> Iterator[None]:
    global _tracing_threads
    with _lock:
        _tracing_threads += 1
        # Dynamo knows the function by identity, from tables that it may build right now. So only its code changes.
        _function.__defaults__, _function.__code__ = _replacement.__defaults__, _replacement.__code__
    _thread.answer, _thread.asked = answer, False
    try:
        yield
    finally:
        _thread.answer = False
        with _lock:
            _tracing_threads -= 1
            if not _tracing_threads:
                _function.__code__, _function.__defaults__ = _real.__code__, None


@contextlib.contextmanager
def answered_truly() -> Iterator[None]:
    """In the middle of a trace, gives this thread PyTorch's own answer."""
    before, _thread.answer = _thread.answer, False
    try:
        yield
    finally:
        _thread.answer = before


def as_compiling(trace: Callable[[], _T], has_answers: Callable[[], bool]) -> _T:
    """The result of `trace`, which reads values if it is not told that it is being compiled.

    `has_answers` says whether the call has run a read, which every later trace must then make too.
    """
    _thread.may_take_back, _thread.masks_asked = True, False
    try:
        with _answering(True):
            return trace()
    except _BetterToRead:
        pass
    finally:
        _thread.may_take_back = False
    _thread.masks_may_read = True
    try:
        with _answering(True):
            return trace()
    except ShardTypeError:
        # A batch that is only planned may have no values.
        if has_answers():
            raise
    finally:
        _thread.masks_may_read = False
    with _answering(True):
        return trace()


def note_attention(trace: Trace, query: Any, key: Any, value: Any, mask: Any = None, *_: Any) -> None:
    """Ends the trace if the answer yes may be why context parallelism gets a mask."""
    if not (_thread.may_take_back and _thread.masks_asked) or mask is None or mask in trace.constants:
        return
    splits = query.sharding.splits[-2] if hasattr(query, "sharding") else ()
    # Answers to earlier reads belong to this trace.
    if trace.reads and not trace.reads.has_read and any(split.ways > 1 for split in splits):
        trace.reads.interrupt = _BetterToRead
        raise _BetterToRead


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
