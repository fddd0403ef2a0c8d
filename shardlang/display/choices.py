"""Text and HTML for the planner's choices."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from shardlang.display import markup
from shardlang.display.markup import FAINT, MONO, RULE, Html, tag
from shardlang.display.units import aligned


@attrs.frozen
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int]
    """The columns that are aligned to the right."""
    notes: Sequence[str]


def table_text(table: Table) -> str:
    return "\n".join([table.title, "", *aligned([table.header, *table.rows], table.numbers), "", *table.notes])


def table_html(table: Table) -> str:
    def row(cells: Sequence[str], style: str) -> Html:
        sides = ["right" if column in table.numbers else "left" for column in range(len(cells))]
        style += "padding:3px 14px 3px 0;white-space:nowrap;"
        return tag("tr", "", [tag("td", f"{style}text-align:{side}", cell) for side, cell in zip(sides, cells)])

    rows = [row(table.header, FAINT), *(row(cells, f"border-top:{RULE};") for cells in table.rows)]
    return markup.card(
        tag("b", "font-size:16px", table.title),
        tag("table", "border-collapse:collapse;margin:8px 0", rows),
        [tag("div", FAINT, note) for note in table.notes],
    )


def code_html(code: str) -> str:
    return markup.card(tag("pre", f"{MONO}margin:0;background:none;color:inherit", code))
