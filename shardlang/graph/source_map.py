"""Maps lines of generated code back to the user's, in tracebacks and in the stacks that anomaly detection records.

Nothing here runs in a call unless it raises, or anomaly detection is on.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import os
import re
import traceback
import weakref
from collections.abc import Iterable, Mapping
from types import CodeType, TracebackType
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import GENERATED, PACKAGE, Source, entries_of, is_users

_RULES = os.path.join(PACKAGE, "rules", "")
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')


@attrs.frozen(eq=False)
class SourceMap:
    """Generated source, compiled, with the user's line behind each of its own lines that has one."""

    code: CodeType
    lines: Mapping[int, Source]


_maps: weakref.WeakValueDictionary[str, SourceMap] = weakref.WeakValueDictionary()
"""By file name. The globals of the generated functions keep a map alive."""


@functools.lru_cache(maxsize=64)
def compiled(source: str, lines: tuple[tuple[int, Source], ...]) -> SourceMap:
    places = [(number, line.file, line.line) for number, line in lines]
    filename = f"{GENERATED} {hashlib.sha256(repr((source, places)).encode()).hexdigest()[:12]}>"
    if (found := _maps.get(filename)) is None:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        found = _maps[filename] = SourceMap(compile(source, filename, "exec"), dict(lines))
        weakref.finalize(found, linecache.cache.pop, filename, None)
    return found


def _users_line(filename: str, number: int) -> Source | None:
    found = _maps.get(filename)
    return found.lines.get(number) if found else None


def point_error_at_user(error: BaseException) -> bool:
    """Replaces the generated frames of an error's traceback with frames at the user's lines. False if it has none."""
    kept: TracebackType | None = None
    found = False
    inner: list[TracebackType] = []
    for entry in reversed(entries_of(error.__traceback__)):
        filename = entry.tb_frame.f_code.co_filename
        if not filename.startswith(GENERATED):
            inner.append(entry)
        elif line := _users_line(filename, entry.tb_lineno):
            # A rule's function for one shard stands for PyTorch's kernel, which has no frame either.
            inner = [each for each in inner if not each.tb_frame.f_code.co_filename.startswith(_RULES)]
            inner.append(_frame_at(line))
            found = True
    for entry in inner:
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    return found


def _frame_at(line: Source) -> TracebackType:
    """A traceback entry for a line that is not running: that of a `raise`, compiled as if it stood there."""
    text, tree = linecache.getline(line.file, line.line).rstrip(), ast.parse("raise LookupError")
    for node in ast.walk(tree):
        columns = {"col_offset": len(text) - len(text.lstrip()), "end_col_offset": len(text.encode())}
        vars(node).update(columns, lineno=line.line, end_lineno=line.line)
    try:
        exec(compile(tree, line.file, "exec").replace(co_name=_function_around(line)), {})
    except LookupError as error:
        return entries_of(error.__traceback__)[-1]
    raise AssertionError


@functools.lru_cache(maxsize=1024)
def _function_around(line: Source) -> str:
    """The name of the nearest `def` above the line that is indented less."""
    indent = float("inf")
    for text in reversed(linecache.getlines(line.file)[: line.line]):
        # A closing bracket may end the parameters of that very `def`.
        if found := re.match(r"(\s*)(?:def (\w+)|[^\s#)])", text):
            if found[2] and len(found[1]) < indent:
                return found[2]
            indent = min(indent, len(found[1]))
    return "<module>"


def point_anomalies_at_user(outputs: Iterable[torch.Tensor], start: int) -> None:
    """Rewrites the stacks that anomaly detection has recorded for `outputs`, since `autograd_clock` showed `start`."""
    seen: set[Any] = set()
    todo: list[Any] = [output.grad_fn for output in outputs]
    while todo:
        node = todo.pop()
        if node is None or node in seen or compat.node_number(node) < start or not node.next_functions:
            continue
        seen.add(node)
        todo += [child for child, _ in node.next_functions]
        if stack := node.metadata.get(compat.FORWARD_STACK):
            node.metadata[compat.FORWARD_STACK] = [kept for frame in stack for kept in _as_users(frame)]


def _as_users(frame: str) -> list[str]:
    """One formatted frame, as the user's frames that it stands for."""
    found = _FRAME.match(frame)
    if found is None or is_users(found[1]):
        return [frame]
    line = _users_line(found[1], int(found[2]))
    return traceback.format_list([(line.file, line.line, _function_around(line), line.text)]) if line else []
