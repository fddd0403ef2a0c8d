"""Answers `torch.compiler.is_compiling()` for code that is being traced.

Libraries ask it before a shortcut that reads a tensor's values, such as dropping a mask that hides nothing. The
first answer is no, which keeps the shortcuts that cost nothing. If the function then reads or is refused, it is yes,
unless that turns out to cost a large attention mask.
"""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from shardlang.errors import ShardTypeError
from shardlang.tracing.builder import Trace
from shardlang.tracing.reads import Interrupt

_T = TypeVar("_T")
_function = torch.compiler.is_compiling
_real = types.FunctionType(_function.__code__, _function.__globals__)
_lock = threading.Lock()
_tracing_threads = 0
LARGE_MASK = 2**22
"""From this many entries, a mask for split queries costs more than the read that may show it to be needless."""


class _BetterToRead(Interrupt):
    """The function is to be traced again, with the answer no."""


class _Thread(threading.local):
    answer = False
    asked = False
    may_take_back = False


_thread = _Thread()


def _is_compiling() -> bool:
    _thread.asked = True
    return _thread.answer or _real()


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


def as_compiling(trace: Callable[[], _T]) -> _T:
    """The result of `trace`, which reads values if it is not told that it is being compiled."""
    _thread.may_take_back = True
    try:
        with _answering(True):
            return trace()
    except _BetterToRead:
        pass
    finally:
        _thread.may_take_back = False
    with _answering(False):
        return trace()


def note_attention(trace: Trace, query: Any, key: Any, value: Any, mask: Any = None, *_: Any) -> None:
    """Ends the trace if the answer yes may be why context parallelism gets a large mask.

    transformers drops its mask if it can read that a batch is not padded.
    """
    if not (_thread.may_take_back and _thread.asked and trace.has_memory) or mask is None or mask in trace.constants:
        return
    # Answers to earlier reads belong to this trace. Ranks with pieces of their own could read different ones.
    if trace.reads is None or trace.reads.has_read or any(value.layout.axes("V") for value in trace.inputs):
        return
    splits = query.sharding.splits[-2] if hasattr(query, "sharding") else ()
    if any(split.ways > 1 for split in splits) and query.shape[-2] * key.shape[-2] >= LARGE_MASK:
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
