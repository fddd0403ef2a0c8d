"""The `shard_fn` decorator, and its cache."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, overload

import attrs
import torch
import torch.distributed as dist

from shardlang.api.interception import interception
from shardlang.api.plan import Plan
from shardlang.api.rank_checks import check_call, share_failure
from shardlang.cache.call_sizes import Symbols
from shardlang.cache.dtensor_entry import DTensorEntry
from shardlang.cache.entry import CacheEntry
from shardlang.cache.keys import ambient, flatten
from shardlang.cache.reads.call import ReadingCall
from shardlang.cache.reads.stages import joined
from shardlang.cache.reads.tracing import ReadHistory, ReadTracing, with_symbolic_reads
from shardlang.cache.symbolic_cache import Lookup, SymbolicCache
from shardlang.cache.unsynced import Unsynced
from shardlang.errors import Source, refuse, shorten_traceback
from shardlang.graph.tuning import Tuning
from shardlang.language import limits
from shardlang.language.sizes import at_sizes
from shardlang.runtime.mesh import current_mesh, required_mesh
from shardlang.runtime.pending_gradients import in_no_sync
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import Body
from shardlang.signatures.signature import Signature
from shardlang.tracing.builder import Options, active

_VARIANTS = 4
"""Traces kept for one key, which differ in the Python state that they read, such as `training` flags."""
_PATHS = 64
"""Traces kept for one key, of a function that reads values."""
_TRACES_BEFORE_WARNING = 8


@attrs.frozen(eq=False)
class PlannedCall:
    plan: Plan
    entry: CacheEntry
    mesh: Any
    tensors: list[Any]
    """The arguments, and what the call closes over."""
    unsynced: Unsynced | None


class ShardFn:
    """A function under `shard_fn`. Call it, or ask for its `plan`."""

    def __init__(self, body: Body, warns: bool = True) -> None:
        functools.update_wrapper(self, body.function, updated=())
        self._body, self._warns = body, warns
        self._cache: dict[Any, list[CacheEntry]] = {}
        self._symbolic, self._reads = SymbolicCache(), ReadHistory()
        self._latest: CacheEntry | None = None
        self._traces = 0
        self._warned_of: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if interception.handler is not None:
            return interception.handler(ShardFn.__call__, self, *args, **kwargs)
        if active.trace is not None:
            return self._body.enter(active.trace, args, kwargs)
        mesh, key, tensors, has_dtensors = _inspect(args, kwargs)
        if mesh is None and not has_dtensors:
            return self._body.function(*args, **kwargs)
        try:
            entry = self._entry(mesh, key, tensors, args, kwargs, has_dtensors)
            if has_dtensors:
                mesh, tensors = entry.enter(mesh, tensors)
        except Exception as error:
            if mesh is not None and mesh.check_ranks:
                share_failure(mesh.backend, self._body.signature.name, error)
            shorten_traceback(error)
            raise error
        try:
            if mesh.check_ranks:
                check_call(entry, tensors)
            if entry.has_stages and interception.defer is not None and not has_dtensors:
                return interception.defer(entry, mesh, tensors)
            return entry.run(mesh, tensors)
        except Exception as error:
            shorten_traceback(error)
            raise error

    def look_up(self, args: Any, kwargs: Any, runs: bool) -> tuple[Any, Any, list[Any]]:
        """The cache entry of a call, its mesh and its tensors. Without a mesh, or with DTensors, the entry is None."""
        mesh, key, tensors, has_dtensors = _inspect(args, kwargs)
        if mesh is None or has_dtensors:
            return None, mesh, tensors
        return self._entry(mesh, key, tensors, args, kwargs, False, runs), mesh, tensors

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The `Plan` of this call. Nothing runs or communicates, except what the function's reads of values need."""
        return self.planned(args, kwargs).plan

    def planned(self, args: Any, kwargs: Any) -> PlannedCall:
        mesh, key, tensors, has_dtensors = _inspect(args, kwargs)
        try:
            mesh = mesh if has_dtensors else required_mesh(mesh)
            entry = self._entry(mesh, key, tensors, args, kwargs, has_dtensors, runs=False)
        except Exception as error:
            shorten_traceback(error)
            raise error
        graphs, checked = [t.graph for t in entry.traces], [t.checked for t in entry.traces]
        form = entry.unsynced(tensors) if in_no_sync.get() and torch.is_grad_enabled() else None
        if form:
            graphs = list(map(at_sizes, form.graphs, entry.values)) if entry.values else form.graphs
        whole = {graph: joined(traced.stages, graph) for graph, traced in dict(zip(graphs, entry.traces)).items()}
        graphs = [whole[graph] for graph in graphs]
        plan = Plan(entry.name, entry.backend, graphs, entry.dropped, checked)
        plan.reads = tuple(str(stage.read) for stage in entry.traces[graphs.index(plan.graph)].stages)
        plan.symbolic_sizes = entry.symbolic_sizes(graphs.index(plan.graph))
        if has_dtensors:
            plan.collectives = [*entry.reductions, *plan.collectives]
        return PlannedCall(plan, entry, mesh, [*tensors, *entry.closed_over], form)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        method: Any = functools.partial(self, instance)
        method.plan = functools.partial(self.plan, instance)
        return method

    def __reduce__(self) -> str:
        return self._body.function.__qualname__

    def __repr__(self) -> str:
        return f"<shard_fn {self._body.signature.name}>"

    def _entry(
        self, mesh: Any, key: Any, tensors: list[Any], args: Any, kwargs: Any, has_dtensors: bool, runs: bool = True
    ) -> Any:
        changed = None
        for entry in self._cache.get(key, ()):
            if not entry.rounds and (changed := entry.stale(tensors)) is None:
                return entry
        for entry in self._symbolic.sized.get(key, ()):
            if entry.stale(tensors) is None:
                return entry
        call = ReadingCall(self._body, mesh, tensors, runs)
        with call.sharing_failure():
            for entry in self._cache.get(key, ()):
                if entry.rounds:
                    if isinstance(found := call.follow(entry, tensors, [()] * len(entry.traces)), list):
                        return self._symbolic.resume(call, entry, found)
                    changed = found or call.last_read
            lookup = None
            if not (has_dtensors or self._body.builtin):
                lookup = self._symbolic.look_up(key, len(mesh.backend.ranks))
                if sized := lookup.find(tensors, call):
                    return sized
                changed = changed or lookup.changed
            entry = self._new_entry(mesh, key, args, kwargs, has_dtensors, call, lookup, changed)
            if entry.rounds:
                return self._symbolic.resume(call, entry, [traced.sizes.hints for traced in entry.traces])
            return entry

    def _new_entry(
        self,
        mesh: Any,
        key: Any,
        args: Any,
        kwargs: Any,
        has_dtensors: bool,
        call: ReadingCall,
        lookup: Lookup | None,
        changed: str | None,
    ) -> CacheEntry:
        body, runs = self._body, call.runs

        def make(symbols: Symbols | None) -> CacheEntry:
            return with_symbolic_reads(
                call, self._reads, lambda reads: CacheEntry(body, mesh, args, kwargs, reads, symbols)
            )

        if has_dtensors:
            entry: CacheEntry = DTensorEntry(body, args, kwargs, ReadTracing(call))
        else:
            entry = lookup.trace(make) if lookup and runs else CacheEntry(body, mesh, args, kwargs, ReadTracing(call))
        if unguarded := [state for state in entry.unguarded if state not in self._warned_of]:
            self._warned_of.update(unguarded)
            _warn_of_unguarded(entry.name, unguarded)
        if not runs:
            entry.rewind()
        with self._lock:
            if not entry.symbols:
                self._cache[key] = [entry, *self._cache.pop(key, ())][: _PATHS if entry.rounds else _VARIANTS]
            if len(self._cache) > limits.CACHED_TRACES:
                del self._cache[next(iter(self._cache))]
            if runs:
                self._traces += 1
                if self._warns and self._latest and self._traces == _TRACES_BEFORE_WARNING:
                    _warn_of_retracing(self._latest, entry, changed, lookup.cause() if lookup and not changed else "")
                self._latest = entry
        return entry


def _inspect(args: Any, kwargs: Any) -> tuple[Any, Any, list[Any], bool]:
    """The mesh of a call or None, its cache key, its tensors, and whether any is a DTensor."""
    key: list[Any] = [ambient()]
    tensors: list[Any] = []
    has_dtensors = flatten(args, key, tensors)
    if kwargs:
        has_dtensors |= flatten(kwargs, key, tensors)
    mesh = current_mesh()
    for tensor in tensors:
        if type(tensor) is Sharded:
            # An equal mesh in force brings its own seed and checks.
            mesh = mesh if mesh is not None and mesh.backend is tensor.mesh.backend else tensor.mesh
            break
    # Equal DeviceMeshes outlive the process groups that they were made on.
    key += mesh and mesh.backend, has_dtensors and dist.group.WORLD
    return mesh, tuple(key), tensors, has_dtensors


def _warn_of_retracing(before: CacheEntry, now: CacheEntry, changed: str | None, pin: str) -> None:
    argument = next((path for path, key in now.keys.items() if before.keys.get(path) != key), None)
    cause = changed or (f"its argument {argument}" if argument else "the mesh, grad mode or autocast")
    message = (
        f"{now.name}() has been traced {_TRACES_BEFORE_WARNING} times, because {cause} keeps changing. "
        + (f"{pin}\nUse sizes only in tensor ops and integer arithmetic, or else: " if pin else "")
        + "Pad shapes to a few sizes, and pass numbers that change as tensors."
    )
    source = Source.here()
    warnings.warn_explicit(message, UserWarning, source.file, source.line)


def _warn_of_unguarded(name: str, states: list[str]) -> None:
    message = (
        f"{name}() uses {'; and '.join(states)}. Later calls will not notice if that changes. "
        "Read it outside the shard_fn, and pass in the numbers or a tensor."
    )
    source = Source.here()
    warnings.warn_explicit(message, UserWarning, source.file, source.line)


def _choice(option: str, value: str, *choices: str) -> str:
    if not isinstance(value, str) or value.strip().lower() not in choices:
        raise refuse(f"{option} must be {' or '.join(map(repr, choices))}, but is {value!r}.")
    return value.strip().lower()


def check_dtype(option: str, dtype: Any) -> None:
    if dtype is not None and dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise refuse(f"{option} must be a floating-point dtype such as torch.float32, but is {dtype!r}.")


@overload
def shard_fn(function: Callable[..., Any], /, **options: Any) -> ShardFn: ...
@overload
def shard_fn(**options: Any) -> Callable[[Callable[..., Any]], ShardFn]: ...
def shard_fn(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    in_types: Any = None,
    out_types: Any = None,
    collectives: str = "insert",
    reduce_dtype: torch.dtype | None = None,
    grad_reduce_dtype: torch.dtype | None = None,
    rng: str = "local",
    **tuning: Any,
) -> Any:
    """Runs a pure single-device function on a mesh, with the collectives that its signature calls for.

    Args:
        in_types: Pytree prefixes of types, one for each argument, in place of the annotations.
        out_types: A pytree prefix of types for the result, in place of the annotation.
        collectives: "insert", or "explicit" to refuse any collective that the function did not ask for.
        reduce_dtype: The dtype in which sums of floats across ranks are taken.
        grad_reduce_dtype: The dtype in which the gradients of weights are summed across ranks, in its place.
        rng: "local", where each shard draws its own numbers, or "whole" for those that one device would draw.
        **tuning: `compile`, `bucket_mb`, `overlap`, `overlap_chunks`, `regather_weights` and `regather_activations`,
            which change how the function runs and never what it computes.
    """
    if unknown := tuning.keys() - attrs.fields_dict(Tuning).keys():
        if only := unknown & {"param_dtype", "remat", "pipeline"}:
            advice = "In a function, cast with .to(dtype), recompute with torch.utils.checkpoint, and place with At(k)."
            raise refuse(f"{min(only)} is an option of sl.parallelize only.", advice)
        known = ["in_types", "out_types", "collectives", "reduce_dtype", "grad_reduce_dtype", "rng"]
        known += attrs.fields_dict(Tuning)
        raise refuse(f"shard_fn has no option {min(unknown)!r}.", f"Its options are {', '.join(known)}.")
    check_dtype("reduce_dtype", reduce_dtype)
    check_dtype("grad_reduce_dtype", grad_reduce_dtype)
    explicit = _choice("collectives", collectives, "insert", "explicit") == "explicit"
    options = Options(explicit, reduce_dtype, _choice("rng", rng, "local", "whole") == "whole", grad_reduce_dtype)
    scope: Mapping[str, Any] = dict(sys._getframe(1).f_locals)

    def decorate(function: Callable[..., Any]) -> ShardFn:
        if not callable(function):
            advice = "Types go in annotations, or in in_types= and out_types=."
            raise refuse(f"shard_fn decorates a function, but got {function!r}.", advice)
        return ShardFn(Body(function, Signature.of(function, in_types, out_types, scope), options, Tuning(**tuning)))

    return decorate if function is None else decorate(function)


def builtin(function: Callable[..., Any], out_types: Any = None, keeps_pending: bool = False) -> ShardFn:
    """One of shardlang's own functions as a `shard_fn`. It has no guards, and never warns that it retraces."""
    signature = Signature.of(function, None, out_types, {})
    return ShardFn(Body(function, signature, Options(), builtin=True, keeps_pending=keeps_pending), warns=False)
