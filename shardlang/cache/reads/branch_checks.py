"""Checks that ranks which have read their own `V` values, and so may have branched, still run the same collectives."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang import trees
from shardlang.cache.reads.stages import Stage
from shardlang.cache.trace_call import RankTrace, Slot
from shardlang.communication.agreement import Intent, Step, digest
from shardlang.communication.backend import Backend
from shardlang.communication.distributed import Distributed
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.eager_ops import EagerOp
from shardlang.graph.fingerprint import fingerprint
from shardlang.graph.flow import gradient_sources
from shardlang.graph.nodes import Graph, Op, Reshard
from shardlang.language import limits
from shardlang.language.sizes import Values, at_sizes, sizes_in
from shardlang.planning.schedule import collectives
from shardlang.tracing.data_dependent.reads import Read

_ADVICE = (
    "Ranks may branch on their own pieces, but every branch must use the same weights and collectives, and a number "
    "read from a piece may reach only V values.\nMake all ranks take one branch: read sl.all_reduce(flag, axis), type "
    "the batch S(0) in place of V, or give each rank the same kinds of data."
)
_LAST = "no further collective"


def steps_of_stage(stage: Stage, axes: Sequence[str], values: Values) -> list[Step]:
    def what(node: Any) -> str:
        if isinstance(node, EagerOp):
            return f"sl.{node.name}"
        if isinstance(node, Op):
            return f"a draw by {node.name}"
        step = node.transfer
        action = step.action if step.communicates else f"backward {step.dual.action}"
        return f"the {action} of {str(step.dtype).removeprefix('torch.')}{at_sizes(list(step.shape), values)}"

    return [
        Step(f"{what(node)} over {axis!r}, for a read", origin=f", at {node.source}")
        for axis in axes
        for node in stage.joint_steps.get(axis, ())
    ]


def _with_shared_results(traced: RankTrace, axes: Sequence[str]) -> Graph:
    """The trace without the results that are each process's own, of which processes may have different numbers.

    Those are its pieces, and a module's plain tensors that have no gradient, which later calls take as pieces.
    """
    plain = {leaf.index for leaf in trees.leaves(traced.results) if isinstance(leaf, Slot) and leaf.plain}
    shared = (
        value
        for index, value in enumerate(traced.checked.outputs)
        if (value.requires_grad or index not in plain) and any(value.layout.kind(axis) != "V" for axis in axes)
    )
    return attrs.evolve(traced.checked, outputs=tuple(shared))


class _Rest:
    """The steps of one trace. They seldom depend on its symbols, which are mostly sizes of pieces."""

    def __init__(self, traced: RankTrace, axes: tuple[str, ...]) -> None:
        self.graphs, self.axes = (_with_shared_results(traced, axes), traced.graph), axes
        sources = gradient_sources(traced.checked)
        self.trained = [i for i, v in enumerate(traced.checked.inputs) if sources[v] and "R" in v.layout.kinds]
        """A gradient that is None on only some ranks is no term of a sum."""
        self.steps: dict[Values, list[Step]] = {}
        shared = [
            (node.outputs, node.args, node.kwargs) if isinstance(node, Op) else node
            for node in (traced.checked.nodes if traced.sizes.symbols else ())
            if any(value.layout.kind(axis) != "V" for value in node.outputs for axis in axes)
            or (isinstance(node, Reshard) and node.transfer.communicates and {*axes} & {*node.transfer.group})
        ]
        self.sizes = sizes_in(shared)

    def at(self, values: Values) -> list[Step]:
        if (key := tuple([size.at(values) for size in self.sizes])) not in self.steps:
            checked, graph = at_sizes(self.graphs, values) if values else self.graphs
            steps = [
                Step(f"a {c.phase} {c.kind} of {c.agreed_size}", origin=f" ({c.reason}), at {c.line}")
                for c in collectives(graph, examples=False)
                if not set(self.axes).isdisjoint(c.axes)
            ]
            shared = digest([[line for line, _ in fingerprint(checked, axis)] for axis in self.axes], self.trained)
            if len(self.steps) >= limits.CACHED_TRACES:
                self.steps.clear()
            self.steps[key] = [*steps, Step(_LAST, shared)]
        return self.steps[key]


_rests: weakref.WeakKeyDictionary[RankTrace, _Rest] = weakref.WeakKeyDictionary()


def steps_of_rest(traced: RankTrace, axes: tuple[str, ...], values: Values) -> list[Step]:
    """The collectives after the last read, and then a hash of all that the ranks along `axes` compute alike."""
    if traced not in _rests:
        _rests[traced] = _Rest(traced, axes)
    return _rests[traced].at(values)


def check_branches(backend: Backend, name: str, read: Read, axes: tuple[str, ...], steps: Sequence[Step]) -> None:
    """Waits for the processes along `axes`, and raises in all of them unless they have equal `steps`."""
    if isinstance(backend, Distributed):
        try:
            backend.groups[axes].check(Intent(f"{name}() after {read}", steps), read.source)
        except ShardTypeError as error:
            headline, _, *details = str(error).splitlines()
            sides = [line for line in details if line.startswith("Rank ")]
            if sides and all(_LAST in side for side in sides):
                headline, sides = "They compute different values where their types say that they share one.", []
            raise diverged(name, read, [headline, *sides]) from None


def diverged(name: str, read: Read, details: Sequence[str]) -> ShardTypeError:
    what = f"{name}() reads a V value with {read.what}, and its ranks then go different ways."
    return refuse(what, "\n".join([*details, _ADVICE]), read.source)
