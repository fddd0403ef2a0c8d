"""Checks that the ranks of a group are about to run the same collectives, on equal whole values.

Ranks that agree exactly learn so from one sum of hashes. Only if the hashes differ do they read each other's `Intent`.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang.communication.call_stacks import Frame, divergence, portable
from shardlang.communication.checksums import are_close
from shardlang.communication.rendezvous import Absent, Rendezvous
from shardlang.errors import Source, refuse

_EVERY_RANK = (
    "Every rank must run the same collectives in the same order. Compute on all ranks, and put only the use of the "
    "result under `if rank == 0:`."
)
_IN_ORDER = "A loop over a set runs in another order in each process. Loop over sorted(...)."


def digest(*parts: Any) -> int:
    """A hash that is the same in every process, of data that JSON can hold."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "little")


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured. The host cannot read values then, and replays would skip a check."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@attrs.frozen
class Step:
    """One collective, as ranks compare it."""

    what: str
    """Its kind, dtypes and shapes."""
    carries: int = 0
    """A hash of how its operands were computed, apart from `V` pieces."""
    inputs: int = 0
    """A hash of which inputs its operands depend on. Ranks that branch on a piece's size may differ in it."""
    origin: str = ""
    """Its reason and line, for messages."""


@attrs.frozen
class Whole:
    """An input that is `I` or `R` on some of a group's axes."""

    axes: Sequence[str]
    form: str
    sketch: Sequence[float]
    tolerances: Sequence[float]


@attrs.frozen
class Intent:
    """What one rank is about to do in a group."""

    name: str
    steps: Sequence[Step]
    wholes: Mapping[str, Whole] = attrs.field(factory=dict)
    stack: Sequence[Frame] = ()
    """The user's frames, for a collective outside a `shard_fn`."""
    position: int = 0
    """How many collectives the group has run before."""

    @staticmethod
    def from_json(text: bytes) -> Intent:
        name, steps, wholes, stack, position = json.loads(text)
        return Intent(name, [Step(*s) for s in steps], {k: Whole(*w) for k, w in wholes.items()}, stack, position)


class Schedule:
    """When a group next checks one sequence of collectives: the 1st, 2nd, 4th, 8th time that it runs, and so on."""

    __slots__ = ("length", "runs", "unchecked")

    def __init__(self, length: int) -> None:
        self.length, self.runs = length, 0
        """How many collectives the sequence has, and how often it will have run before the next check."""
        self.unchecked = 0
        """The collectives that may still run before that check."""

    def passed(self) -> None:
        self.unchecked, self.runs = (self.runs + 1) * self.length, 2 * self.runs + 1


class Agreement:
    """The checks of one process group. `process` is this process's global rank."""

    def __init__(self, rendezvous: Rendezvous, process: int) -> None:
        self._rendezvous, self._process = rendezvous, process
        self.position = 0
        """How many collectives have run on the group."""
        self.schedules: dict[int, Schedule] = {}
        """By a hash of a sequence of collectives that leaves out sizes. Ranks share these, however each has traced."""
        self.shapes: set[int] = set()
        """The hashes of the shapes at which those sequences have been checked."""

    def check(self, intent: Intent, lines: Mapping[str, Sequence[int]], source: Source | None = None) -> None:
        """Raises on every rank of the group, or on none.

        `lines` has, for each axis of the group, the global ranks that differ from this one only along it.
        """
        intent = attrs.evolve(intent, position=self.position)
        common = digest([(s.what, s.carries, s.inputs) for s in intent.steps], portable(intent.stack), self.position)
        # The first rank of a line adds its hash once for each other rank, and they subtract theirs.
        total = 0
        for axis, line in lines.items():
            wholes = sorted((name, w.form, w.sketch) for name, w in intent.wholes.items() if axis in w.axes)
            total += digest(common, wholes, line[0], line[1]) * (len(line) - 1 if line[0] == self._process else -1)
        try:
            problem = self._rendezvous.sum(total) and self._compare(intent, lines)
        except Absent as absent:
            what = f"Rank {self._process} waited {absent.args[0]:.1f} s for the other ranks along {', '.join(lines)}"
            advice = "Or another rank has failed, or needs a longer timeout."
            raise refuse(f"{what} to join {intent.name}.", f"{_EVERY_RANK}\n{advice}", source) from absent.__cause__
        if problem:
            raise refuse(*problem, source)

    def _compare(self, intent: Intent, lines: Mapping[str, Sequence[int]]) -> tuple[str, str] | None:
        """Each rank compares itself with the first of each of its lines. All return the first problem found."""
        store, prefix = self._rendezvous.store, f"check {self._rendezvous.completed}"
        if is_first := any(line[0] == self._process for line in lines.values()):
            store.set(f"{prefix} rank {self._process}", json.dumps(attrs.astuple(intent)))
        problem = None
        for axis, (first, *_) in lines.items():
            if first != self._process and not problem:
                theirs = Intent.from_json(store.get(f"{prefix} rank {first}"))
                problem = _difference(theirs, intent, first, self._process, axis)
        if problem:
            store.compare_set(f"{prefix} problem", "", json.dumps(problem))
        failed = self._rendezvous.sum(bool(problem))
        if is_first:
            store.delete_key(f"{prefix} rank {self._process}")
        return tuple(json.loads(store.get(f"{prefix} problem"))) if failed else None


def _difference(a: Intent, b: Intent, rank_a: int, rank_b: int, axis: str) -> tuple[str, str] | None:
    """What is wrong between two ranks that differ along `axis`, and the advice for it. `b` is this process's."""
    ranks = f"ranks {rank_a} and {rank_b}"
    wholes = [(name, x, b.wholes[name]) for name, x in a.wholes.items() if axis in x.axes and name in b.wholes]

    def differing_whole(name: str, how: str) -> tuple[str, str]:
        return (
            f"{name[0].upper()}{name[1:]} is taken as whole along {axis!r}, but {how} on {ranks}.",
            "If it is a weight, seed all ranks alike, or call sl.broadcast_(model) before the first step.\n"
            f'For each rank\'s own batch, use sl.from_local(x, "<{axis}: S(0)>"), or type it <{axis}: V>.\n'
            "sl.parallelize takes either type in inputs=.",
        )

    def differing_steps(x: Step, y: Step, advice: str) -> tuple[str, str]:
        sides = [f"Rank {rank} has {s.what}{s.origin}." for rank, s in ((rank_a, x), (rank_b, y))]
        return f"The collectives of {ranks} do not match.", "\n".join([*sides, advice])

    for name, x, y in wholes:
        if x.form != y.form and a.name == b.name:
            return differing_whole(name, f"is {x.form} and {y.form}")
    for s, t in itertools.zip_longest(a.steps, b.steps, fillvalue=Step("no further collective")):
        if s.what != t.what:
            return differing_steps(s, t, _EVERY_RANK if a.stack or b.stack else f"{_EVERY_RANK}\n{_IN_ORDER}")
        if s.carries != t.carries:
            advice = "They carry different values: other tensors, or ones computed with other Python numbers."
            return differing_steps(s, t, f"{advice}\n{_IN_ORDER}")
    if sorted(s.inputs for s in a.steps) == sorted(s.inputs for s in b.steps):
        for s, t in zip(a.steps, b.steps):
            if s.inputs != t.inputs:
                return differing_steps(s, t, f"They carry the same values in another order.\n{_IN_ORDER}")
    if apart := divergence(b.stack, a.stack):
        sides = [f"Rank {rank} is at {at}    {at.text}" for rank, at in ((rank_a, apart[1]), (rank_b, apart[0]))]
        return f"Different lines bring {ranks} to {b.steps[0].what}.", "\n".join([*sides, _EVERY_RANK])
    if a.position != b.position:
        return f"Before {b.name}, {ranks} have run {a.position} and {b.position} collectives together.", _EVERY_RANK
    for name, x, y in wholes:
        if not are_close(x.sketch, y.sketch, *x.tolerances):
            return differing_whole(name, "its values differ")
    return None
