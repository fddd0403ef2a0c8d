"""A plan arranged by the user's source: functions, their lines, and what each line gives and sends."""

from __future__ import annotations

import ast
import collections
import functools
import linecache
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import attrs

from shardlang.display.units import tensor_name
from shardlang.errors import Source
from shardlang.graph.collective import Collective
from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.language.mesh_shape import MeshShape
from shardlang.language.types import Type

_K, _T = TypeVar("_K"), TypeVar("_T")
_SHORT = 16
"""A plan of more lines than this folds away the functions in which nothing happens."""
_INDEX = re.compile(r"(?<=[\[.])\d+(?=[\].])")
CHANGE = re.compile(r"(<\w+: [^<>]*>) to (<\w+: [^<>]*>)$")
"""The two types in a reason."""


@attrs.frozen
class Traffic:
    """The collectives of one line that share a phase, a kind and axes, such as those of repeated layers."""

    phase: str
    kind: str
    axes: tuple[str, ...]
    count: int
    bytes: int
    reasons: tuple[str, ...]


@attrs.frozen
class Line:
    source: Source
    results: tuple[tuple[str, Type], ...]
    """The dtype and shape, and the type, of what the line computes."""
    traffic: tuple[Traffic, ...]
    fallbacks: tuple[str, ...]
    text: str

    @property
    def eventful(self) -> bool:
        return bool(self.traffic or self.fallbacks)


@attrs.frozen
class Function:
    name: str
    place: str
    header: str
    """Its `def`, on one line. Empty for code outside any function."""
    lines: tuple[Line, ...]


@attrs.frozen
class Total:
    axes: tuple[str, ...]
    count: int
    forward: int
    backward: int

    @property
    def bytes(self) -> int:
        return self.forward + self.backward


@attrs.frozen
class Listing:
    name: str
    mesh: MeshShape
    functions: tuple[Function, ...]
    folded: tuple[Function, ...]
    totals: tuple[Total, ...]
    fallbacks: tuple[str, ...]
    dropped: tuple[str, ...]
    peak_bytes: int

    @property
    def count(self) -> int:
        return sum(total.count for total in self.totals)

    @property
    def bytes(self) -> int:
        return sum(total.bytes for total in self.totals)


def listing(name: str, graph: Graph, records: Sequence[Collective], dropped: Sequence[str], peak_bytes: int) -> Listing:
    """`graph` is as traced, so that its values are those that the user wrote."""
    nodes, sent = _grouped(graph.nodes, lambda node: node.source), _grouped(records, lambda record: record.line)
    leaving = _leaving(graph)
    lines = [_line(source, nodes.get(source, ()), sent.get(source, ()), leaving) for source in {**nodes, **sent}]
    lines = [line for line in lines if line.results or line.eventful]
    functions = [
        Function(title, own[0].source.place, header, tuple(sorted(own, key=lambda line: line.source.line)))
        for (_, title, header), own in _grouped(lines, lambda line: _enclosing(line.source)).items()
    ]
    functions.sort(key=lambda function: function.name not in ("", name))
    busy = any(line.eventful for line in lines)
    quiet = _grouped(functions, lambda f: busy and len(lines) > _SHORT and not any(line.eventful for line in f.lines))
    totals = [
        Total(axes, len(own), *(sum(r.bytes for r in own if r.phase == phase) for phase in ("forward", "backward")))
        for axes, own in _grouped(records, lambda record: record.axes).items()
    ]
    totals.sort(key=lambda total: [len(total.axes), *map(graph.mesh.axes.index, total.axes)])
    fallbacks = tuple(f"{op} at {line.source}" for line in lines for op in line.fallbacks)
    shown, folded = tuple(quiet.get(False, ())), tuple(quiet.get(True, ()))
    return Listing(name, graph.mesh, shown, folded, tuple(totals), fallbacks, tuple(dropped), peak_bytes)


def _grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _leaving(graph: Graph) -> set[Value]:
    """The values that another line than their own reads."""
    made = {value: node.source for node in graph.nodes for value in node.outputs}
    return {value for node in graph.nodes for value in node.inputs if made.get(value) != node.source} | {*graph.outputs}


def _line(source: Source, nodes: Sequence[Node], records: Sequence[Collective], leaving: set[Value]) -> Line:
    # What a line passes to a shard_fn is no result of that line.
    own = [node for node in nodes if not (isinstance(node, Reshard) and node.reason.startswith("argument "))]
    values = [v for node in own if _name(node) == _name(own[-1]) for v in node.outputs if v in leaving]
    results = dict.fromkeys((tensor_name(v.dtype, v.shape), v.layout) for v in values)
    # Backward runs in reverse. Turned round, each collective stands beside the one whose gradient it carries.
    records = [r for r in records if r.phase == "forward"] + [r for r in reversed(records) if r.phase != "forward"]
    traffic = [
        Traffic(*key, len(alike), sum(record.bytes for record in alike), merged(map(_reason, alike)))
        for key, alike in _grouped(records, lambda record: (record.phase, record.kind, record.axes)).items()
    ]
    fallbacks = dict.fromkeys(node.name for node in nodes if isinstance(node, Op) and node.fallback)
    text = source.text or "# " + ", ".join(dict.fromkeys(map(_name, nodes)))
    return Line(source, tuple((name, layout.type) for name, layout in results), tuple(traffic), tuple(fallbacks), text)


def _name(node: Node) -> str:
    return node.name if isinstance(node, Op) else "reshard"


def _reason(record: Collective) -> str:
    """A record's reason, with its types cut down to the collective's axes where those show the change."""

    def narrowed(change: re.Match[str]) -> str:
        before, after = (Type(e for e in Type(text).entries if e[0] in record.axes) for text in change.groups())
        return change[0] if before == after else f"{before} to {after}"

    return CHANGE.sub(narrowed, record.reason)


def merged(reasons: Iterable[str]) -> tuple[str, ...]:
    """Reasons without repeats. Those that differ in a layer's index, or in one name, become one."""
    distinct = dict.fromkeys(reasons)
    by_pattern = _grouped(distinct, lambda reason: _INDEX.sub("*", reason))
    names: dict[tuple[str, str], list[str]] = {}
    for pattern, alike in by_pattern.items():
        reason = pattern if len(alike) > 1 else alike[0]
        found = re.fullmatch(r"(.*?)(\S*[^\s\d]\S*)( of .*)", reason)
        before, name, after = found.groups() if found else (reason, "", "")
        names.setdefault((before, after), []).append(name)
    return tuple(f"{before}{_few(found)}{after}" for (before, after), found in names.items())


def _few(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 5 else f"{', '.join(names[:3])} and {len(names) - 3:,} more"


def _enclosing(source: Source) -> tuple[tuple[str, int], str, str]:
    """Where the innermost function around a line starts, its name and its header."""
    around = [d for d in _definitions("".join(linecache.getlines(source.file))) if d[0] <= source.line <= d[1]]
    first, _, name, header = max(around, default=(0, 0, "", ""))
    return (source.file, first), name, header


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> list[tuple[int, int, str, str]]:
    try:
        tree = ast.parse(text)
    except SyntaxError:
        # The file has been edited since it ran.
        return []
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return [(f.lineno, f.end_lineno or f.lineno, f.name, _header(f)) for f in functions]


def _header(function: ast.FunctionDef) -> str:
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    return f"def {function.name}({ast.unparse(function.args)}){returns}:".replace("'<", '"<').replace(">'", '>"')
