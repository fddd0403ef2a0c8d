"""Summarises why a line's collectives run, and merges the reasons that repeat from layer to layer."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

import attrs

from shardlang.display.units import grouped
from shardlang.graph.collective import Collective
from shardlang.language.placement import DUAL
from shardlang.language.types import Type

_REASON = re.compile(
    r"(?:(?P<occasion>gradient|gathered again|checkpoint repeats): )?(?:bucket of (?P<bucket>\d+), from )?"
    r"(?P<subject>.*?)(?:: (?P<before><\w+: [^<>]*>) to (?P<after><\w+: [^<>]*>))?",
    re.DOTALL,
)
_INDEX = re.compile(r"(?<=[\[. ])\d+(?=[\].])")
_NAME = re.compile(r"(argument |the weight )(\S+)( of .*|)", re.DOTALL)
_MOST_NAMES = 5


@attrs.frozen
class Reason:
    subject: str
    """The value that is communicated, such as "argument q, k, v of attention()"."""
    change: tuple[Type, Type] | None = None
    """Its types before and after; in backward, those of the gradient."""
    occasion: str = ""
    """Why it runs in backward: "gradient", "gathered again" or "checkpoint repeats". Empty in forward."""
    companions: int = 0
    """How many other values share its bucket."""

    def words(self, gradient_of: str) -> str:
        """The reason as text, without the change of type. `gradient_of` is the prefix that marks a gradient."""
        occasion = gradient_of if self.occasion == "gradient" else self.occasion and f"{self.occasion}: "
        return occasion + self.subject + f" + {self.companions:,} more in a bucket" * bool(self.companions)

    def __str__(self) -> str:
        return self.words("gradient of ") + (": {} to {}".format(*self.change) if self.change else "")


def reasons_of(records: Iterable[Collective]) -> tuple[Reason, ...]:
    """The distinct reasons of some collectives. Those that differ only in a layer's index or in one name are merged."""
    distinct = dict.fromkeys((record.reason, record.axes) for record in records)
    alike = grouped((_parse_reason(*key) for key in distinct), lambda reason: attrs.evolve(reason, subject=""))
    return tuple(
        attrs.evolve(kind, subject=subject)
        for kind, reasons in alike.items()
        for subject in merged(reason.subject for reason in reasons)
    )


def _parse_reason(text: str, axes: Sequence[str]) -> Reason:
    found = _REASON.fullmatch(text)
    assert found is not None
    change = None
    if found["before"]:
        before, after = Type(found["before"]), Type(found["after"])
        if _on(before, axes) != _on(after, axes):
            before, after = _on(before, axes), _on(after, axes)
        change = (_dual(after), _dual(before)) if found["occasion"] == "gradient" else (before, after)
    return Reason(found["subject"], change, found["occasion"] or "", int(found["bucket"] or 1) - 1)


def _on(type: Type, axes: Sequence[str]) -> Type:
    return Type(entry for entry in type.entries if entry[0] in axes)


def _dual(type: Type) -> Type:
    return Type(
        (axis, attrs.evolve(placement, kind=DUAL.get(placement.kind, placement.kind)))
        for axis, placement in type.entries
    )


def merged(subjects: Iterable[str]) -> list[str]:
    names: dict[tuple[str, str], list[str]] = {}
    for pattern, alike in grouped(dict.fromkeys(subjects), lambda subject: _INDEX.sub("*", subject)).items():
        subject = pattern if len(alike) > 1 else alike[0]
        before, name, after = found.groups() if (found := _NAME.fullmatch(subject)) else (subject, "", "")
        names.setdefault((before, after), []).append(name)
    return [f"{before}{_abbreviate(own)}{after}" for (before, after), own in names.items()]


def _abbreviate(names: Sequence[str]) -> str:
    """Joins names into a short list. Dotted names share their common parts, as in "mlp.{up, down}.weight"."""
    paths = [name.split(".") for name in names]
    head = _shared([path[:-1] for path in paths])
    tail = _shared([path[: len(head) : -1] for path in paths])[::-1]
    own = [".".join(path[len(head) : len(path) - len(tail)]) for path in paths]
    listed = ", ".join(own) if len(own) <= _MOST_NAMES else f"{', '.join(own[:3])} and {len(own) - 3:,} more"
    return ".".join([*head, f"{{{listed}}}" if len(own) > 1 and (head or tail) else listed, *tail])


def _shared(paths: Sequence[Sequence[str]]) -> list[str]:
    return [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))]
