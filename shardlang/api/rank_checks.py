"""Verifies what is otherwise taken on trust: that ranks make the same call, on equal whole values."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from shardlang.cache.compare_traces import Fingerprints, compare_traces, fingerprints_of, printed
from shardlang.cache.entry import CacheEntry
from shardlang.communication.backend import Backend
from shardlang.communication.checksums import checksum, neighbours
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.nodes import Value
from shardlang.language.layout import Layout
from shardlang.runtime.sharded import Sharded

_PURPOSE = "a call of a shard_fn"


@attrs.frozen
class _Tensor:
    layout: Layout
    form: str
    shape: tuple[int, ...]
    checksum: str


@attrs.frozen
class _Call:
    name: str
    error: str = ""
    tensors: Mapping[str, _Tensor] = attrs.field(factory=dict)
    statics: Mapping[str, str] = attrs.field(factory=dict)
    fingerprints: Fingerprints = attrs.field(factory=dict)


def _summary(tensor: Any, value: Value) -> _Tensor:
    form = f"{value.dtype} {value.layout}" + " with a gradient" * value.requires_grad
    replicated = value.layout.mesh.real(value.layout.axes("IR"))
    local = tensor.local if isinstance(tensor, Sharded) else tensor
    return _Tensor(value.layout, form, value.shape, checksum(local) if replicated else "")


def share_failure(backend: Backend, name: str, error: Exception) -> None:
    """Takes this rank's turn in the check, so that the others raise too instead of waiting."""
    backend.share([_Call(name, f"{type(error).__name__}: {error}")], _PURPOSE)


def check_call(entry: CacheEntry, tensors: Sequence[Any]) -> None:
    """Compares this process's call with every other's. All of them raise, or none does."""
    traced, name = entry.traces[0], entry.name
    paths = itertools.chain(entry.paths, (f"from outside the function (number {i})" for i in itertools.count(1)))
    summaries = {p: _summary(t, v) for p, t, v in zip(paths, [*tensors, *traced.closed_over], traced.graph.inputs)}
    statics = {
        path: printed(key[-1] if isinstance(key, tuple) else key)
        for path, key in entry.keys.items()
        if path not in summaries
    }
    calls = entry.backend.share([_Call(name, "", summaries, statics, fingerprints_of(traced))], _PURPOSE)
    for rank, call in enumerate(calls):
        if call.error:
            raise ShardTypeError(f"Rank {rank} cannot run {call.name}():\n{call.error}")
    for axis, a, b in neighbours(entry.backend.shape):
        if difference := _difference(calls[a], calls[b], axis):
            raise refuse(f"Ranks {a} and {b} do not make the same call to {name}().", difference)
    compare_traces(name, entry.backend.shape, [call.fingerprints for call in calls])


def _difference(a: _Call, b: _Call, axis: str) -> str:
    if a.name != b.name:
        return f"One calls {a.name}(), and the other {b.name}()."
    if odd := (a.tensors.keys() ^ b.tensors.keys()) | (a.statics.keys() ^ b.statics.keys()):
        return f"Only one of them passes the argument {min(odd)}."
    for path, x in a.tensors.items():
        y, kind = b.tensors[path], x.layout.kind(axis)
        if x.form != y.form or (kind != "V" and x.shape != y.shape):
            return f"The argument {path} is {list(x.shape)} {x.form} on one, and {list(y.shape)} {y.form} on the other."
        if kind in "IR" and x.checksum != y.checksum:
            return f"The argument {path} is <{axis}: {kind}>, but its values differ. Pieces that may differ are V."
    path = next((path for path in a.statics if a.statics[path] != b.statics[path]), "")
    return path and f"The argument {path} is {a.statics[path]} on one, and {b.statics[path]} on the other."
