"""Decides whether two ranks have come to a collective from the same place in the user's program."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import multiprocessing.process
import os
import sys
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from shardlang.errors import Source, is_users

Frame = tuple[str, str, int]
"""A file, a function's name, and the line that it is running."""

_STARTED = time.time()


def users_stack() -> list[Frame]:
    """The frames of the user's code on this thread, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    # A forked process also has its parent's frames, which are at the line that started it.
    while frame is not None and frame.f_code.co_filename != multiprocessing.process.__file__:
        code = frame.f_code
        # A mode that intercepts every op is not the line that ran this one.
        if is_users(code.co_filename) and code.co_name not in ("__torch_function__", "__torch_dispatch__"):
            frames.append((code.co_filename, f"{code.co_name} {code.co_firstlineno}", frame.f_lineno))
        frame = frame.f_back
    return frames


def innermost(stack: Sequence[Frame]) -> Source | None:
    """The line that a stack is running."""
    return Source(stack[0][0], stack[0][2]) if stack else None


def portable(stack: Sequence[Frame]) -> list[Frame]:
    """The stack without folder names, since machines may keep one program in different folders."""
    return [(os.path.basename(file), function, line) for file, function, line in stack]


def divergence(mine: Sequence[Frame], theirs: Sequence[Frame]) -> tuple[Source, Source] | None:
    """The two lines of the innermost function in which the ranks are at different points, or None.

    Opposite conditions count as one point, as in `if rank == 0: save(w.full())` and `if rank != 0: w.full()`.
    """
    files = {os.path.basename(file): file for file, _, _ in reversed(mine)}
    theirs = [(files.get(os.path.basename(file), file), function, line) for file, function, line in theirs]
    for depth, (file, function, line) in enumerate(mine):
        same = [index for index, frame in enumerate(theirs) if frame[:2] == (files[os.path.basename(file)], function)]
        if same and all(theirs[index][2] != line for index in same):
            # Without the source, a correct program looks the same. A rank that did run a collective too many stays one
            # behind the others, so a later check or the time-out stops it.
            if _parsed(file) is None or _are_opposite(mine[: depth + 1], theirs[: same[0] + 1]):
                return None
            return Source(file, line), Source(file, theirs[same[0]][2])
    return None


class _Condition(NamedTuple):
    """What must hold for a line to run."""

    names: frozenset[str]
    """The variables and attributes that the test reads."""
    test: str
    branch: int


def _are_opposite(mine: Sequence[Frame], theirs: Sequence[Frame]) -> bool:
    """Whether each stack is under a condition that the other is not under, and both of those read the same names."""
    a, b = ({c for file, _, line in stack for c in _conditions(file, line)} for stack in (mine, theirs))
    return not {c.names for c in a - b}.isdisjoint(c.names for c in b - a)


@functools.lru_cache(maxsize=64)
def _parsed(file: str) -> ast.Module | None:
    """None if there is no source, or if it has been edited while the program ran."""
    with contextlib.suppress(OSError):
        if os.path.getmtime(file) > _STARTED:
            return None
    try:
        return ast.parse("".join(lines)) if (lines := linecache.getlines(file)) else None
    except SyntaxError:
        return None


@functools.lru_cache(maxsize=1024)
def _conditions(file: str, line: int) -> tuple[_Condition, ...]:
    """The branches that a line is in, and the early exits of its function that it comes after."""

    def holds(nodes: Sequence[ast.stmt | ast.expr]) -> bool:
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in nodes)

    def search(node: ast.AST) -> Iterator[_Condition]:
        if isinstance(node, ast.If | ast.IfExp | ast.Match):
            test, branches = _branches(node)
            taken = [index for index, branch in enumerate(branches) if holds(branch)]
            if line > (node.end_lineno or 0) and any(map(_exits, branches)):
                taken = [index for index, branch in enumerate(branches) if not _exits(branch)]
            parts = [part for part in ast.walk(test) if isinstance(part, ast.Name | ast.Attribute)]
            names = frozenset(part.id if isinstance(part, ast.Name) else part.attr for part in parts)
            yield from (_Condition(names, ast.dump(test), index) for index in taken)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) or holds([child]):
                yield from search(child)

    return tuple(search(tree)) if (tree := _parsed(file)) else ()


def _branches(node: ast.If | ast.IfExp | ast.Match) -> tuple[ast.expr, list[Sequence[ast.stmt | ast.expr]]]:
    """What a node tests, and the code that runs for each outcome. The last may be none."""
    if isinstance(node, ast.Match):
        return node.subject, [*(case.body for case in node.cases), []]
    return node.test, [node.body, node.orelse] if isinstance(node, ast.If) else [[node.body], [node.orelse]]


def _exits(block: Sequence[ast.stmt | ast.expr]) -> bool:
    """Whether the code after a block is skipped when the block runs."""
    match block[-1:]:
        case [ast.With(body=body) | ast.Try(body=body)]:
            return _exits(body)
        case [ast.If(body=body, orelse=orelse)]:
            return _exits(body) and _exits(orelse)
        case [ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)))]:
            return name in ("exit", "_exit", "quit")
    return bool(block) and isinstance(block[-1], ast.Return | ast.Raise | ast.Continue | ast.Break)
