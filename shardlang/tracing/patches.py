"""Catches what no mode sees: custom autograd functions and activation checkpoints.

The patches are process-wide while any thread traces, and do nothing on the other threads.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch.utils.checkpoint

from shardlang import compat
from shardlang.errors import refuse
from shardlang.tracing.apply import apply
from shardlang.tracing.builder import Trace, active

_checkpoint: Any = torch.utils.checkpoint
_real_generator = getattr(_checkpoint, compat.CHECKPOINT_GENERATOR)
_lock = threading.Lock()
_tracing_threads = 0


@contextlib.contextmanager
def _region(trace: Trace) -> Iterator[None]:
    """A checkpoint within a checkpoint is part of the outer one."""
    outer = trace.region
    trace.region = outer or len(trace.nodes) + 1
    try:
        yield
    finally:
        trace.region = outer


def _generator(function: Any, preserve_rng_state: Any, context_fn: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    if active.trace is None:
        yield from _real_generator(function, preserve_rng_state, context_fn, *args, **kwargs)
        return
    if context_fn is not _checkpoint.noop_context_fn:
        raise refuse("A checkpoint with a context_fn cannot be traced inside a shard_fn.")
    with _region(active.trace):
        yield


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    trace = active.trace
    if trace is None or compat.in_plain_eager():
        return super(compat.FunctionBase, cls).apply(*args, **kwargs)
    if cls is _checkpoint.CheckpointFunction:
        with _region(trace):
            return args[0](*args[2:])
    if trace.depth == 0 and compat.any_autocast():
        raise refuse(f"The autograd.Function {cls.__name__} cannot be traced under autocast.")
    with trace:
        return apply(trace, cls, args, kwargs)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    global _tracing_threads
    with _lock:
        _tracing_threads += 1
        compat.FunctionBase.apply = classmethod(_apply)
        setattr(_checkpoint, compat.CHECKPOINT_GENERATOR, _generator)
    try:
        yield
    finally:
        with _lock:
            _tracing_threads -= 1
            if not _tracing_threads:
                del compat.FunctionBase.apply
                setattr(_checkpoint, compat.CHECKPOINT_GENERATOR, _real_generator)
