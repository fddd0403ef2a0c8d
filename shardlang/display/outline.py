"""Finds the statement, the enclosing blocks and the function to which a line of the user's file belongs."""

from __future__ import annotations

import ast
import functools
import linecache
import textwrap
from collections.abc import Iterator

import attrs

from shardlang.errors import Source

_BLOCKS = (ast.For, ast.While, ast.With)
_LONGEST_STATEMENT = 8
"""A statement of more lines than this is shown line by line."""
_LONGEST_HEADER = 90


@attrs.frozen
class Statement:
    source: Source
    """Its first line."""
    text: str
    blocks: tuple[Source, ...] = ()
    """The `for`, `while` and `with` lines around it in its function, outermost first."""
    function: Definition | None = None


@attrs.frozen
class Definition:
    source: Source
    name: str
    header: str
    """Its `def`, on one line."""


def statement_at(source: Source) -> Statement:
    """The statement that a line is part of."""
    lines = linecache.getlines(source.file)
    around = list(_enclosing_statements(_parsed("".join(lines)), source.line))
    function, blocks, owner = None, list[Source](), ""
    for node in around:
        start = Source(source.file, node.lineno)
        if isinstance(node, ast.ClassDef):
            owner = f"{node.name}."
        elif isinstance(node, ast.FunctionDef):
            name, owner, blocks = owner + node.name, "", []
            function = Definition(start, name, _header(name, node))
            if source.line < node.body[0].lineno:
                return Statement(start, function.header, (), function)
        elif function and isinstance(node, _BLOCKS) and node.body[0].lineno <= source.line <= _end(node.body[-1]):
            blocks += [start] * (node.lineno < source.line)
    first, last = source.line, source.line
    if around and not hasattr(around[-1], "body") and _end(around[-1]) - around[-1].lineno < _LONGEST_STATEMENT:
        first, last = around[-1].lineno, _end(around[-1])
    text = textwrap.dedent("".join(lines[first - 1 : last])).strip()
    return Statement(Source(source.file, first), text, tuple(blocks), function)


def _start(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _end(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _enclosing_statements(tree: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The statements that span a line, outermost first."""
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, ast.stmt) and _start(child) <= line <= _end(child):
            yield child
            yield from _enclosing_statements(child, line)
            return
        if isinstance(child, ast.excepthandler | ast.match_case):
            yield from _enclosing_statements(child, line)


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        # The file has been edited since it ran.
        return ast.parse("")


def _header(name: str, function: ast.FunctionDef) -> str:
    """The function's `def` on one line. If that is long, only its sharding annotations are kept."""
    parameters, result = function.args, function.returns
    if len(ast.unparse(parameters)) > _LONGEST_HEADER:
        named = (*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs)
        written = ", ".join(ast.unparse(arg) if _is_type(arg.annotation) else arg.arg for arg in named)
        result = result if _is_type(result) else None
    else:
        written = ast.unparse(parameters)
    returns = f" -> {ast.unparse(result)}" if result else ""
    return f"def {name}({written}){returns}:".replace("'<", '"<').replace(">'", '>"')


def _is_type(annotation: ast.expr | None) -> bool:
    parts = ast.walk(annotation) if annotation else ()
    return any(isinstance(part, ast.Constant) and ":" in str(part.value) for part in parts)
