"""Reads from a function's bytecode how it uses the names that it mentions."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence

import attrs

_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_FILLERS = ("EXTENDED_ARG", "PUSH_NULL")
_STATEMENT_ENDS = ("STORE_", "POP_", "RETURN_", "JUMP_", "YIELD_", "FOR_", "COPY", "DUP_")
_RECORDERS = ("append", "appendleft", "add", "extend", "insert", "update")
_ITEM_UPDATES = (("STORE_SUBSCR", None), ("COPY", 2), ("DUP_TOP_TWO", None))


@attrs.frozen
class NameUsage:
    """What one function, with those defined inside it, does with variables and attributes."""

    names: frozenset[str]
    """Its globals and attributes."""
    strings: frozenset[str]
    looked_up: frozenset[str]
    """The first string after each `getattr` or `hasattr`."""
    read: frozenset[str]
    """What it reads other than to update it, as `calls += 1` and `log.append(x)` do."""
    advanced: frozenset[str]
    """What it gives to `next`."""
    compares_identity: bool
    """Whether it uses `is` on anything but a constant."""


@functools.lru_cache(maxsize=1024)
def name_usage(code: types.CodeType) -> NameUsage:
    codes = list(_nested(code))
    steps = [step for own in codes for step in dis.get_instructions(own) if step.opname not in _FILLERS]
    loads = [index for index, step in enumerate(steps) if step.opname in _LOADS]
    strings = {i: s.argval for i, s in enumerate(steps) if s.opname == "LOAD_CONST" and isinstance(s.argval, str)}
    lookups = [index for index in loads if steps[index].argval in ("getattr", "hasattr")]
    return NameUsage(
        frozenset(name for own in codes for name in own.co_names),
        frozenset(strings.values()),
        frozenset(next((text for at, text in strings.items() if at > index), "") for index in lookups),
        frozenset(steps[index].argval for index in loads if not _only_updates(steps, index)),
        frozenset(_last_loaded(steps[index + 1 :]) for index in loads if steps[index].argval == "next"),
        any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(steps)),
    )


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _only_updates(steps: Sequence[dis.Instruction], index: int) -> bool:
    """Whether the load at `index` is that of `n += 1`, `log.append(x)`, `log[key] = x` or `log[key] += 1`."""
    load, following = steps[index], steps[index + 1]
    if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return following.argval in _RECORDERS
    if following.opname.startswith("LOAD_") and (steps[index + 2].opname, steps[index + 2].arg) in _ITEM_UPDATES:
        return True
    end = next((steps[i] for i in range(index, len(steps)) if steps[i].opname.startswith(_STATEMENT_ENDS)), load)
    return end.opname == load.opname.replace("LOAD", "STORE") and end.argval == load.argval


def _last_loaded(steps: Sequence[dis.Instruction]) -> str:
    """The last name of the dotted expression that `steps` start with."""
    attributes = itertools.takewhile(lambda step: step.opname == "LOAD_ATTR", steps[1:])
    return str([steps[0], *attributes][-1].argval)
