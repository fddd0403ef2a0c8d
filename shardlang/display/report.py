"""Text and HTML for a simulated step."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs

from shardlang.display import markup
from shardlang.display.markup import FAINT, Html, tag
from shardlang.display.timeline import Timeline
from shardlang.display.units import aligned


@attrs.frozen
class Breakdown:
    name: str
    parts: Mapping[str, float]
    unit: Callable[[float], str]

    @property
    def total(self) -> str:
        return self.unit(sum(self.parts.values()))

    @property
    def rows(self) -> list[tuple[str, str, float]]:
        """The name, the amount and the share of each part that is not 0."""
        total = sum(self.parts.values())
        return [(name, self.unit(n), n / total) for name, n in self.parts.items() if n]


@attrs.frozen
class Report:
    title: str
    breakdowns: tuple[Breakdown, ...]
    verdict: str
    fits: bool
    notes: tuple[str, ...]
    timeline: Timeline


def report_text(report: Report) -> str:
    rows: list[tuple[str, str, str]] = []
    for breakdown in report.breakdowns:
        rows += [("", "", ""), (breakdown.name, breakdown.total, "")]
        rows += [(f"  {name}", amount, f"{share:.0%}") for name, amount, share in breakdown.rows]
    table = aligned(rows, right=(1, 2))
    return "\n".join([report.title, *table, "", report.verdict, *report.notes, "", repr(report.timeline)])


def report_html(report: Report) -> str:
    return markup.card(
        tag("b", "font-size:16px", report.title),
        tag("div", "display:flex;flex-wrap:wrap;gap:8px 36px;margin:8px 0", map(_table, report.breakdowns)),
        tag("div", markup.legible(markup.GREEN if report.fits else markup.RED), report.verdict),
        [tag("div", markup.legible(markup.ORANGE), note) for note in report.notes],
        tag("div", "margin-top:10px", report.timeline.picture()),
    )


def _table(breakdown: Breakdown) -> Html:
    def row(name: str, amount: str, share: float) -> Html:
        bar = tag("div", f"width:{share * 100:.0f}px;height:8px;border-radius:2px;background:{markup.BLUE}")
        cells = [("", name), ("text-align:right", amount), ("", bar)]
        return tag("tr", "", [tag("td", f"padding:1px 10px 1px 0;{style}", cell) for style, cell in cells])

    total = tag("b", "font-size:20px", breakdown.total)
    table = tag("table", "border-collapse:collapse", [row(*each) for each in breakdown.rows])
    return tag("div", "", total, " ", tag("span", FAINT, breakdown.name), table)
