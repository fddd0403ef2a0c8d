"""A plan organised by the user's source: its functions, their lines, and each line's results and collectives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from shardlang.display.notes import fallback_note
from shardlang.display.outline import Statement, statement_at
from shardlang.display.reasons import Reason, reasons_of
from shardlang.display.units import grouped, tensor_name
from shardlang.errors import Source
from shardlang.graph.collective import Collective
from shardlang.graph.nodes import Graph, Node, Op, Reshard, Value
from shardlang.language.mesh_shape import MeshShape
from shardlang.language.types import Type

MOST_SHOWN = 3
"""How many of a line's results, or of a collective's reasons, are shown before the rest are summarised."""
_SHORT = 16
"""A plan with more lines than this hides the functions that have no collective and no fallback."""


@attrs.frozen
class Traffic:
    """The collectives of one line that share a phase, a kind and axes, such as those of repeated layers."""

    phase: str
    kind: str
    axes: tuple[str, ...]
    count: int
    bytes: int
    reasons: tuple[Reason, ...]
    worst_bytes: int
    """More than `bytes` where sizes follow values, and `bytes` is for an even load."""


@attrs.frozen
class Line:
    """A statement, or the `for`, `while` or `with` line of a block that contains one."""

    source: Source
    text: str
    depth: int
    results: tuple[tuple[str, Type], ...] = ()
    """The dtype and shape, and the type, of what the line computes."""
    traffic: tuple[Traffic, ...] = ()
    fallbacks: tuple[str, ...] = ()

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

    @property
    def eventful(self) -> bool:
        return any(line.eventful for line in self.lines)

    def __str__(self) -> str:
        return f"{self.name}()" if self.name else self.place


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
class Costs:
    """What a plan costs a rank, apart from communication."""

    peak_bytes: int
    flops: int
    redundancy: float
    waste: tuple[str, ...]


@attrs.frozen
class Listing:
    name: str
    mesh: MeshShape
    functions: tuple[Function, ...]
    folded: tuple[Function, ...]
    totals: tuple[Total, ...]
    fallbacks: tuple[str, ...]
    gathers: tuple[str, ...]
    """The ops whose rule gathers an operand."""
    dropped: tuple[str, ...]
    costs: Costs
    symbolic: str
    """The symbolic sizes with their values in this call, if there are any."""

    @property
    def count(self) -> int:
        return sum(total.count for total in self.totals)

    @property
    def bytes(self) -> int:
        return sum(total.bytes for total in self.totals)


def listing(
    name: str,
    graph: Graph,
    records: Sequence[Collective],
    dropped: Sequence[str],
    costs: Costs,
    sizes: Mapping[str, int],
) -> Listing:
    """Builds the listing. `graph` is the one from before the passes, so its values are those that the user wrote."""
    functions = sorted(_functions(graph, records), key=lambda function: function.name not in ("", name))
    long = sum(len(function.lines) for function in functions) > _SHORT
    folds = long and any(function.eventful for function in functions)
    folded = grouped(functions, lambda function: folds and not function.eventful)
    totals = [
        Total(axes, len(own), *(sum(r.bytes for r in own if r.phase == phase) for phase in ("forward", "backward")))
        for axes, own in grouped(records, lambda record: record.axes).items()
    ]
    totals.sort(key=lambda total: [len(total.axes), *map(graph.mesh.axes.index, total.axes)])
    fallbacks = tuple(f"{op} at {line.source}" for f in functions for line in f.lines for op in line.fallbacks)
    gathers = dict.fromkeys(
        fallback_note(n) for n in graph.nodes if isinstance(n, Op) and n.gathered and not n.fallback
    )
    shown, hidden = tuple(folded.get(False, ())), tuple(folded.get(True, ()))
    symbolic = ", ".join(f"{label} = {n}" for label, n in sizes.items())
    return Listing(
        name, graph.mesh, shown, hidden, tuple(totals), fallbacks, tuple(gathers), tuple(dropped), costs, symbolic
    )


def _functions(graph: Graph, records: Sequence[Collective]) -> Iterator[Function]:
    statement = functools.cache(statement_at)
    nodes = grouped(graph.nodes, lambda node: statement(node.source))
    sent = grouped(records, lambda record: statement(record.line))
    results = _results(graph, nodes)
    for (file, function), statements in grouped({**nodes, **sent}, lambda at: (at.source.file, at.function)).items():
        lines: dict[int, Line] = {}
        for at in statements:
            line = _line(at, nodes.get(at, ()), results.get(at, ()), sent.get(at, ()))
            if line.results or line.eventful:
                blocks = {block.line: Line(block, block.text, depth) for depth, block in enumerate(at.blocks)}
                lines = {**blocks, **lines, at.source.line: line}
        if lines:
            name, header = (function.name, function.header) if function else ("", "")
            yield Function(name, Source(file, 0).place, header, tuple(lines[number] for number in sorted(lines)))


def _results(graph: Graph, nodes: Mapping[Statement, Sequence[Node]]) -> dict[Statement, list[Value]]:
    """The values to show as each statement's results. Arguments that it passes to other functions do not count."""
    place = {node: at for at, own in nodes.items() for node in own}
    made = {value: at for node, at in place.items() for value in node.outputs}
    read_elsewhere = {value for node, at in place.items() for value in node.inputs if made.get(value) is not at}
    last_run = {at: {*run} for at, run in itertools.groupby(graph.nodes, place.__getitem__)}
    returned, results = {*graph.outputs}, {}
    for at, all_nodes in nodes.items():
        own = [node for node in all_nodes if not (isinstance(node, Reshard) and node.reason.startswith("argument "))]
        # A statement in a loop ends in the same op each time, though its shapes may change.
        final = {
            node for node in own if _name(node) == _name(own[-1]) or (node in last_run[at] and isinstance(node, Op))
        }
        results[at] = [
            v for node in own for v in node.outputs if v in returned or (node in final and v in read_elsewhere)
        ]
    return results


def _line(at: Statement, nodes: Sequence[Node], values: Sequence[Value], records: Sequence[Collective]) -> Line:
    layouts = dict.fromkeys((tensor_name(value.dtype, value.shape), value.layout) for value in values)
    results = tuple((name, layout.type) for name, layout in layouts)
    fallbacks = dict.fromkeys(node.name for node in nodes if isinstance(node, Op) and node.fallback)
    text = at.text or "# " + ", ".join(dict.fromkeys(map(_name, nodes)))
    return Line(at.source, text, len(at.blocks), results, _traffic(records), tuple(fallbacks))


def _traffic(records: Sequence[Collective]) -> tuple[Traffic, ...]:
    forward = [record for record in records if record.phase == "forward"]
    order = {f"gradient: {record.reason}": index for index, record in reversed(list(enumerate(forward)))}
    # List each backward collective in the position of the forward one that it mirrors, and any others last.
    backward = [record for record in reversed(records) if record.phase != "forward"]
    backward.sort(key=lambda record: order.get(record.reason, len(forward)))
    return tuple(
        Traffic(*key, len(alike), sum(r.bytes for r in alike), reasons_of(alike), sum(r.worst_bytes for r in alike))
        for key, alike in grouped(forward + backward, lambda record: (record.phase, record.kind, record.axes)).items()
    )


def _name(node: Node) -> str:
    return node.name if isinstance(node, Op) else "reshard"
