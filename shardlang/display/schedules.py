"""A pipeline's schedule as text and as a picture: a row for each rank, and a cell for each pass over a microbatch."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from shardlang.display import markup
from shardlang.display.markup import FAINT, MONO, Html, side_by_side, tag
from shardlang.display.units import aligned, byte_size, counted

_PASSES = {
    "F": ("forward", markup.BLUE),
    "B": ("backward", markup.GREEN),
    "I": ("backward of inputs", markup.GREEN),
    "W": ("backward of weights", markup.VIOLET),
}
_COLUMNS = 116
_WIDTH, _ROW, _MOST_CELLS = 760, 24, 4000


@attrs.frozen
class Cell:
    kind: str
    stage: int
    microbatch: int
    start: int
    end: int


@attrs.frozen
class Chart:
    """A schedule to draw. The unit of time is one stage's forward, and a backward takes two units."""

    schedule: str
    axis: str
    rows: Sequence[Sequence[Cell]]
    peaks: Sequence[int]
    """The peak memory of each row's ranks, in bytes."""

    @property
    def length(self) -> int:
        return max(row[-1].end for row in self.rows)

    @property
    def bubble(self) -> float:
        """The share of the step in which a rank waits."""
        return 1 - sum(cell.end - cell.start for row in self.rows for cell in row) / (self.length * len(self.rows))

    @property
    def title(self) -> str:
        cells = [cell for row in self.rows for cell in row]
        stages, microbatches = (1 + max(getattr(cell, name) for cell in cells) for name in ("stage", "microbatch"))
        batches = f"{microbatches:,} microbatch{'es' * (microbatches != 1)}"
        bubble = f"a bubble of {self.bubble:.0%} if stages take equally long"
        return f"{self.schedule} over {counted(stages, 'stage')} and {batches}: {bubble}"

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in _PASSES if any(cell.kind == kind for cell in self.rows[0])]


def chart_text(chart: Chart) -> str:
    """Where there is room, each cell has the number of its microbatch."""
    width = 1 + len(str(max(cell.microbatch for cell in chart.rows[0])))
    scale = width if chart.length * width <= _COLUMNS else min(1, _COLUMNS / chart.length)
    rows = []
    for rank, (cells, peak) in enumerate(zip(chart.rows, chart.peaks)):
        line = ["."] * round(chart.length * scale)
        for cell in cells:
            start, end = round(cell.start * scale), round(cell.end * scale)
            text = (
                f"{cell.kind}{cell.microbatch}".ljust(end - start, "-") if scale == width else cell.kind * (end - start)
            )
            line[start:end] = text
        rows.append((f"{chart.axis}={rank}", f"|{''.join(line)}|", f"peak {byte_size(peak)}"))
    legend = "  ".join(f"{kind} {_PASSES[kind][0]}" for kind in chart.kinds)
    return "\n".join([chart.title, *aligned([*rows, ("", f"{legend}  . bubble", "")])])


def chart_html(chart: Chart) -> str:
    left, unit, shapes = 16 + 7 * len(f"{chart.axis}={len(chart.rows)}"), _WIDTH / chart.length, []
    detailed = sum(map(len, chart.rows)) <= _MOST_CELLS
    for rank, (cells, peak) in enumerate(zip(chart.rows, chart.peaks)):
        shapes += [_text(f"{chart.axis}={rank}", 0, rank), _text(f"peak {byte_size(peak)}", left + _WIDTH + 8, rank)]
        for kind in () if detailed else chart.kinds:
            lines = "".join(
                f"M{left + c.start * unit:.1f} {rank * _ROW + 12}h{(c.end - c.start) * unit:.2f}"
                for c in cells
                if c.kind == kind
            )
            shapes.append(tag("path", f"stroke:{_PASSES[kind][1]};stroke-width:{_ROW - 4}", d=lines))
        for cell in cells if detailed else ():
            x, width, (name, colour) = left + cell.start * unit, (cell.end - cell.start) * unit, _PASSES[cell.kind]
            title = tag("title", "", f"{name} of microbatch {cell.microbatch} at stage {cell.stage}")
            place = {"x": f"{x:.1f}", "y": rank * _ROW + 2, "width": f"{max(width - 1, 0.5):.1f}", "height": _ROW - 4}
            # A rank's later stages are paler.
            shapes.append(
                tag(
                    "rect",
                    f"opacity:{0.9 - 0.3 * (cell.stage // len(chart.rows) % 2):.1f}",
                    title,
                    fill=colour,
                    rx=2,
                    **place,
                )
            )
            shapes += [_text(str(cell.microbatch), x + width / 2, rank, "middle")] * (
                unit > 7 * len(str(cell.microbatch))
            )
    width, height = left + _WIDTH + 110, len(chart.rows) * _ROW
    svg = tag("svg", "max-width:100%", shapes, width=width, viewBox=f"0 0 {width} {height}", role="img")
    legend = side_by_side([markup.pill(_PASSES[kind][1], _PASSES[kind][0]) for kind in chart.kinds], gap=6)
    return markup.card(tag("div", FAINT + MONO + "margin-bottom:6px", chart.title), svg, legend)


def _text(text: str, x: float, row: int, anchor: str = "start") -> Html:
    return tag(
        "text", f"font-size:11px;text-anchor:{anchor}", text, x=f"{x:.1f}", y=row * _ROW + 16, fill="currentColor"
    )
