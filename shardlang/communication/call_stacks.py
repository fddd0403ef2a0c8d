"""Decides whether two ranks have come to a collective from the same place in the user's program."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sys
from collections.abc import Sequence
from types import FrameType

from shardlang.errors import Source, is_users

Frame = tuple[str, str, int]
"""A file, a function's name, and the line that it is running."""


def users_stack() -> list[Frame]:
    """The frames of the user's code on this thread, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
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

    The two branches of one `if` count as one point, as in `if rank == 0: save(w.full())`, `else: w.full()`.
    """
    lines: dict[tuple[str, str], list[int]] = {}
    for file, function, line in portable(theirs):
        lines.setdefault((file, function), []).append(line)
    for file, function, line in mine:
        others = lines.get((os.path.basename(file), function), [line])
        if line not in others:
            return None if _are_alternatives(file, line, others[0]) else (Source(file, line), Source(file, others[0]))
    return None


@functools.lru_cache(maxsize=256)
def _are_alternatives(file: str, a: int, b: int) -> bool:
    """Whether an `if` or a `match` runs only one of two lines."""

    def holds(nodes: Sequence[ast.stmt | ast.expr], line: int) -> bool:
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in nodes)

    first, last = sorted((a, b))

    def separates(node: ast.AST) -> bool:
        if isinstance(node, ast.If) and holds(node.body, first) and not holds(node.body, last):
            return holds(node.orelse, last) or isinstance(node.body[-1], ast.Return | ast.Continue | ast.Break)
        if isinstance(node, ast.IfExp):
            return holds([node.body], first) and holds([node.orelse], last)
        return isinstance(node, ast.Match) and sum(holds(c.body, a) != holds(c.body, b) for c in node.cases) == 2

    return any(map(separates, ast.walk(ast.parse("".join(linecache.getlines(file))))))
