"""Reads the text of a type, as people type it, into (axis, placement) pairs."""

from __future__ import annotations

import re
import unicodedata

from shardlang.errors import ShardTypeError, refuse
from shardlang.language import limits
from shardlang.language.placement import ONE_BLOCK, Placement, proportions

AXIS_NAME = re.compile(r"[^\W\d]\w*")
_TOKEN = re.compile(rf"{AXIS_NAME.pattern}|(?:[-+]\s*)?[0-9]+|\S")
_INTEGER = re.compile(r"(?:[-+]\s*)?[0-9]+")
_CLOSERS = {"<": ">", "{": "}"}
_SPELLINGS = {
    "I": ("i", "invariant"),
    "R": ("r", "replicated"),
    "P": ("p", "partial"),
    "V": ("v", "varying"),
    "S": ("s", "shard", "sharded"),
    "A": ("at",),
    "*": ("*",),
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings}
_EXAMPLE = "A type reads like <dp: V, tp: S(0)>."
_PLACEMENTS = "The placements are I, R, P, V, S(0), S(0, blocks=3), At(0) and *."
_SPLIT = "Write the dimension as a number, as in S(0), S(-1) or S(0, blocks=3)."
_AT = "Write the rank's position along the axis as a number, as in At(0)."
_BLOCKS = "Write a count, blocks=3, or proportions, blocks=(4, 1, 1)."
# What word processors and web pages put into pasted text.
_PASTED = str.maketrans({"\u2212": "-", "\u2013": "-", "\ufeff": " ", "\u200b": " "})


def point_at(text: str, position: int, what: str, advice: str) -> ShardTypeError:
    """An error with a caret under one spot of a type's text."""
    start = max(0, position - 60)
    shown = "".join(c if c.isprintable() else " " for c in text[start : position + 60])
    return refuse(what, f"    {shown}\n    {' ' * (position - start)}^\n{advice}")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [(m.group(), m.start()) for m in _TOKEN.finditer(text)] + [("", len(text))]
        self.at = 0

    @property
    def token(self) -> str:
        return self.tokens[self.at][0]

    def take(self, *options: str) -> bool:
        found = self.token.lower() in options
        self.at += found
        return found

    def error(self, what: str, advice: str) -> ShardTypeError:
        return point_at(self.text, self.tokens[self.at][1], what, advice)

    def expected(self, what: str, advice: str) -> ShardTypeError:
        found = repr(self.token[:40]) if self.token else "the end"
        return self.error(f"Expected {what} in this type, but found {found}.", advice)

    def entries(self) -> tuple[tuple[str, Placement], ...]:
        closer = _CLOSERS.get(self.token, "")
        self.at += bool(closer)
        found: dict[str, tuple[str, Placement]] = {}
        while self.token not in (closer, ""):
            axis = self.token
            if not AXIS_NAME.fullmatch(axis):
                raise self.expected("the name of a mesh axis", _EXAMPLE)
            if axis.casefold() in found:
                advice = f"Give each axis one placement, as in <{axis}: {found[axis.casefold()][1]}>."
                raise self.error(f"The axis {axis!r} is named twice in this type.", advice)
            self.at += 1
            if not self.take(":"):
                raise self.expected(f"':' after the axis {axis!r}", _EXAMPLE)
            found[axis.casefold()] = (axis, self.placement())
            line_break = "\n" in self.text[self.tokens[self.at - 1][1] : self.tokens[self.at][1]]
            if not self.take(",") and not line_break and self.token not in (closer, ""):
                raise self.expected("',' between axes", _EXAMPLE)
        if closer and not self.take(closer):
            raise self.expected(repr(closer), _EXAMPLE)
        if self.token:
            raise self.expected("nothing more", _EXAMPLE)
        return tuple(found.values())

    def placement(self) -> Placement:
        kind = _KINDS.get(self.token.lower())
        if self.token.lower() == "replicate":
            advice = "Write I for what DTensor calls Replicate, or R for a value whose gradient is a pending sum."
            raise self.error("'Replicate' could mean I or R.", advice)
        if kind is None:
            raise self.expected("a placement", _PLACEMENTS)
        self.at += 1
        if kind == "A":
            return self.stage()
        if kind != "S":
            if self.take("(") and not self.take(")"):
                raise self.expected("')'", f"Only S takes a dimension: write {kind}.")
            return Placement(kind)
        if not self.take("("):
            raise self.expected("a dimension after S", _SPLIT)
        if self.take("dim") and not self.take("="):
            raise self.expected("'='", _SPLIT)
        dim, blocks = self.integer("a dimension", _SPLIT), ONE_BLOCK
        if self.take(",") and self.token != ")":
            if not (self.take("blocks") and self.take("=")):
                raise self.expected("'blocks='", _SPLIT)
            blocks = self.blocks()
            self.take(",")
        if not self.take(")"):
            raise self.expected("')'", _SPLIT)
        return Placement("S", dim, blocks)

    def stage(self) -> Placement:
        if not self.take("("):
            raise self.expected("a rank after At", _AT)
        rank = stage = self.integer("a rank", _AT, 0, limits.STAGES - 1)
        if self.take(",") and self.token != ")":
            if not (self.take("stage") and self.take("=")):
                raise self.expected("'stage='", "Where a rank runs several stages, write At(1, stage=5).")
            stage = self.integer("a stage", _AT, rank, limits.STAGES - 1)
            self.take(",")
        if not self.take(")"):
            raise self.expected("')'", _AT)
        return Placement("A", rank=rank, stage=stage)

    def blocks(self) -> tuple[int, ...]:
        if not self.take("(", "["):
            return ONE_BLOCK * self.integer("a number of blocks", _BLOCKS, 1, limits.BLOCKS)
        sizes = [self.integer("a block's size", _BLOCKS, 1)]
        while self.take(",") and self.token not in (")", "]"):
            sizes.append(self.integer("a block's size", _BLOCKS, 1))
        if not self.take(")", "]"):
            raise self.expected("')'", _BLOCKS)
        return proportions(sizes)

    def integer(self, what: str, advice: str, least: int = -(2**62), most: int = 2**62) -> int:
        if not _INTEGER.fullmatch(self.token):
            raise self.expected(what, advice)
        value = int("".join(self.token.split()))
        if not least <= value <= most:
            raise self.expected(f"{what} from {least:,} to {most:,}", advice)
        self.at += 1
        return value


def tidy(text: str) -> str:
    """Text with look-alike characters, such as a full-width colon, in their plain form."""
    return unicodedata.normalize("NFKC", text.translate(_PASTED))


def parse(text: str) -> tuple[tuple[str, Placement], ...]:
    if len(text) > limits.TYPE_LENGTH:
        raise refuse(f"This type has {len(text):,} characters, and the limit is {limits.TYPE_LENGTH:,}.")
    return _Parser(tidy(text)).entries()
