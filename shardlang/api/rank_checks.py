"""Verifies what is otherwise taken on trust: that ranks make the same call, on equal whole values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from shardlang import trees
from shardlang.api.outermost import Traced
from shardlang.errors import ShardTypeError, Source, refuse
from shardlang.graph.fingerprint import fingerprint
from shardlang.graph.nodes import Value
from shardlang.language.layout import Layout
from shardlang.language.mesh_shape import MeshShape
from shardlang.planning.schedule import agreed_calls
from shardlang.runtime.agreement import checksum, neighbours
from shardlang.runtime.backend import Backend
from shardlang.runtime.sharded import Sharded

if TYPE_CHECKING:
    from shardlang.api.compiled import Compiled

Fingerprints = Mapping[str, Sequence[tuple[str, Source]]]


@functools.lru_cache(maxsize=64)
def _fingerprints(traced: Traced) -> Fingerprints:
    statics = (f"return {[_printed(leaf) for leaf in trees.leaves(traced.results)]}", Source.here())
    return {
        axis: [*fingerprint(traced.checked, axis), statics, *agreed_calls(traced.graph, axis)]
        for axis in traced.checked.mesh.axes
    }


def _printed(value: Any) -> str:
    """An object's default repr holds its address, which differs between processes."""
    return "an object" if " at 0x" in repr(value) else repr(value)


def check_traces(name: str, mesh: MeshShape, traces: Sequence[Traced]) -> None:
    """Compares the traces of all the ranks of a simulated mesh."""
    _compare_traces(name, mesh, [_fingerprints(traced) for traced in traces])


def _compare_traces(name: str, mesh: MeshShape, ranks: Sequence[Fingerprints]) -> None:
    for axis, a, b in neighbours(mesh):
        if ranks[a] is ranks[b]:
            continue
        for (mine, source), (theirs, _) in zip(ranks[a][axis], ranks[b][axis]):
            if mine != theirs:
                raise refuse(
                    f"{name}() does not come out the same on ranks {a} and {b}, which differ only along {axis!r}.",
                    f"Rank {a} has: {mine}\nRank {b} has: {theirs}\n"
                    "The size of a V piece may reach only V values, and a named collective needs pieces of equal "
                    "shape.\nApply the size to the V operand, as in x / x.shape[0] * w, or pad the pieces.",
                    source if source.file else None,
                )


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
    backend.share([_Call(name, f"{type(error).__name__}: {error}")])


def check_call(compiled: Compiled, tensors: Sequence[Any]) -> None:
    """Compares this process's call with every other's. All of them raise, or none does."""
    traced, name = compiled.traces[0], compiled.name
    paths = itertools.chain(compiled.paths, (f"from outside the function (number {i})" for i in itertools.count(1)))
    summaries = {p: _summary(t, v) for p, t, v in zip(paths, [*tensors, *traced.closed_over], traced.graph.inputs)}
    statics = {
        path: _printed(key[-1] if isinstance(key, tuple) else key)
        for path, key in compiled.keys.items()
        if path not in summaries
    }
    calls = compiled.backend.share([_Call(name, "", summaries, statics, _fingerprints(traced))])
    for rank, call in enumerate(calls):
        if call.error:
            raise ShardTypeError(f"Rank {rank} cannot run {call.name}():\n{call.error}")
    for axis, a, b in neighbours(compiled.backend.shape):
        if difference := _difference(calls[a], calls[b], axis):
            raise refuse(f"Ranks {a} and {b} do not make the same call to {name}().", difference)
    _compare_traces(name, compiled.backend.shape, [call.fingerprints for call in calls])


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
