"""Catches what no mode sees: custom autograd functions, activation checkpoints, and changes to global state.

The patches are process-wide while any thread traces, and do nothing on the other threads.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy.random
import torch.utils.checkpoint

from shardlang import compat
from shardlang.errors import is_users, refuse
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.checkpoints import checkpoint_region, keeps_by
from shardlang.tracing.constants import tensors_in
from shardlang.tracing.custom_ops.probing import apply_custom
from shardlang.tracing.flex.patch import redirected
from shardlang.tracing.patches.function_aliases import attribute_reader
from shardlang.tracing.tracer import NO_DTENSORS

_checkpoint: Any = torch.utils.checkpoint
_real_generator = getattr(_checkpoint, compat.CHECKPOINT_GENERATOR)
_lock = threading.Lock()
_installed = contextlib.ExitStack()
_tracing_threads = 0


class _Thread(threading.local):
    patched = False
    inlines_checkpoints = False


_thread = _Thread()


def _traced() -> Trace | None:
    """This thread's trace, unless the tracer itself is running plain PyTorch for the moment."""
    trace = active.trace
    return None if trace is None or (trace.depth and compat.in_plain_eager()) else trace


def _generator(*args: Any, **kwargs: Any) -> Iterator[None]:
    if (trace := _traced()) is None:
        yield from [None] if _thread.inlines_checkpoints else _real_generator(*args, **kwargs)
        return
    # Releases differ in how they pass it.
    contexts = kwargs.get("context_fn", args[2])()
    policy = compat.policy_of(contexts[0])
    if policy is None and any(type(context) is not contextlib.nullcontext for context in contexts):
        what = "Inside a shard_fn, a checkpoint's context_fn must return create_selective_checkpoint_contexts(...)."
        raise refuse(what, "Recomputation runs no Python. Enter other contexts inside the checkpointed function.")
    with checkpoint_region(trace, policy and keeps_by(policy)):
        yield


def _has_gradient(args: tuple[Any, ...]) -> bool:
    return any(getattr(arg, "requires_grad", False) for arg in args)


def _reentrant(trace: Trace, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """As on one device, autograd sees only the tensors that are arguments or results themselves."""
    if not (trace.made_leaves or _has_gradient(args)):
        warnings.warn("None of the inputs have requires_grad=True. Gradients will be None", stacklevel=5)
        with torch.no_grad():
            return function(*args)
    with checkpoint_region(trace):
        returned = function(*args)
    nested = [out for out in (returned if isinstance(returned, tuple) else [returned]) if not torch.is_tensor(out)]
    if any(tensor.requires_grad for tensor in tensors_in(*nested)):
        what = "A reentrant checkpoint gives no gradient to the tensors inside a list or a dict that it returns."
        raise refuse(what, "Return a flat tuple, or pass use_reentrant=False.")
    return returned


def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A native `apply` binds keywords and handles `torch.vmap` itself, and comes back as an alias does.
    if (trace := _traced()) is None or (compat.NATIVE_APPLY and (kwargs or compat.functorch_is_active())):
        if _thread.inlines_checkpoints and cls is _checkpoint.CheckpointFunction:
            with torch.set_grad_enabled(torch.is_grad_enabled() and _has_gradient(args[2:])):
                return args[0](*args[2:])
        return super(compat.FunctionBase, cls).apply(*args, **kwargs)
    return _apply_traced(trace, cls, args, kwargs)


def _apply_traced(trace: Trace, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if cls is _checkpoint.CheckpointFunction:
        return _reentrant(trace, args[0], args[2:])
    if cls.__name__ == "BackwardHookFunction":
        raise refuse("A module's backward hook cannot be traced inside a shard_fn.", "Use a custom autograd.Function.")
    if cls.__module__.startswith(("torch.distributed.tensor.", "torch.distributed.fsdp.")):
        raise refuse("A DTensor cannot be made inside a shard_fn, and FSDP2 cannot run there.", NO_DTENSORS)
    trace.note_autocast()
    with trace:
        return apply_custom(trace, cls, args, kwargs)


def _refusing(real: Callable[..., Any], what: str, advice: str) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _traced() is not None:
            raise refuse(f"{what} cannot be traced inside a shard_fn.", advice)
        return real(*args, **kwargs)

    return call


def _drawing(real: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active.trace is not None and is_users(sys._getframe(1).f_code.co_filename):
            what = f"{name}() would be drawn once, when the shard_fn is traced, and differently in each process."
            raise refuse(what, "Use PyTorch's random ops, or draw it outside and pass it in.")
        return real(*args, **kwargs)

    return call


def _get_stance(stance: Any) -> str:
    """Has a function under `torch.compile` run as the plain one. `set_stance` would do that on every thread."""
    return "force_eager" if _thread.patched else vars(stance)["stance"]


def _set_stance(stance: Any, name: str) -> None:
    vars(stance)["stance"] = name


def _patch_stance() -> bool:
    """Returns False while the compiler, which takes seconds to import, has not been."""
    if (stance := compat.stance_class()) and not isinstance(vars(stance).get("stance"), property):
        _patch(stance, "stance", property(_get_stance, _set_stance))
    return stance is not None


def _loading_compiler(real: Callable[..., Any]) -> Callable[..., Any]:
    """The traced function may be the first to call `torch.compile`, as it is through `torch.cond`."""

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        compiled = real(*args, **kwargs)
        with _lock:
            if _tracing_threads:
                _patch_stance()
        return compiled

    return call


_SEEDING = "Call mesh.manual_seed(n) outside the shard_fn."
_GLOBAL_STATE = [
    *((torch, f"set_default_{name}", "Pass dtype=, or set it around the call.") for name in ("dtype", "tensor_type")),
    *((owner, name, _SEEDING) for owner in (torch, torch.random) for name in ("manual_seed", "seed", "set_rng_state")),
    *((torch.cuda, name, _SEEDING) for name in ("manual_seed", "manual_seed_all", "set_rng_state")),
]
_PYTHON_DRAWS = [
    (module, name)
    for module in (random, numpy.random)
    for name, member in vars(module).items()
    if isinstance(getattr(member, "__self__", None), random.Random | numpy.random.RandomState) and "state" not in name
]


def _patch(owner: Any, name: str, replacement: Any) -> None:
    if name in vars(owner):
        _installed.callback(setattr, owner, name, vars(owner)[name])
    else:
        _installed.callback(delattr, owner, name)
    setattr(owner, name, replacement)


def _install() -> None:
    _patch(torch.autograd.Function if compat.NATIVE_APPLY else compat.FunctionBase, "apply", classmethod(_apply))
    if compat.NATIVE_APPLY:
        _patch(compat.FunctionMeta, "__getattribute__", attribute_reader(_traced, _apply_traced))
    _patch(_checkpoint, compat.CHECKPOINT_GENERATOR, _generator)
    _installed.enter_context(redirected(_traced))
    hooks, advice = torch.autograd.graph.saved_tensors_hooks, "Put it around the call."
    _patch(hooks, "__enter__", _refusing(hooks.__enter__, "saved_tensors_hooks or save_on_cpu", advice))
    for owner, name, advice in _GLOBAL_STATE:
        _patch(owner, name, _refusing(getattr(owner, name), f"{owner.__name__}.{name}", advice))
    if not _patch_stance():
        _patch(torch, "compile", _loading_compiler(torch.compile))
    for module, name in _PYTHON_DRAWS:
        _patch(module, name, _drawing(getattr(module, name), f"{module.__name__}.{name}"))


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Keeps the patches installed. The first thread to enter installs them, and the last to leave removes them."""
    global _tracing_threads
    with _lock:
        if not _tracing_threads:
            _install()
        _tracing_threads += 1
    before, _thread.patched = _thread.patched, True
    try:
        yield
    finally:
        _thread.patched = before
        with _lock:
            _tracing_threads -= 1
            if not _tracing_threads:
                _installed.close()


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """In the middle of a trace, lets this thread run compiled code."""
    before, _thread.patched = _thread.patched, False
    try:
        yield
    finally:
        _thread.patched = before


@contextlib.contextmanager
def checkpoints_inlined() -> Iterator[None]:
    """On this thread a checkpoint is a plain call, so backward runs nothing of the function again."""
    before, _thread.inlines_checkpoints = _thread.inlines_checkpoints, True
    try:
        with patched():
            yield
    finally:
        _thread.inlines_checkpoints = before
