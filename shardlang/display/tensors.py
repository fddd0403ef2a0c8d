"""A sharded value as a picture, and as text."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from shardlang.display import markup
from shardlang.display.markup import FAINT, INK, MONO, Html, rank_colour, side_by_side, tag
from shardlang.display.runs import Run
from shardlang.display.tiling import Panel, Tiling, position, rank_list
from shardlang.display.units import aligned, byte_size

_LABEL = f"{MONO}{FAINT}font-size:11px;white-space:nowrap;"
_HATCH = "background-image:repeating-linear-gradient(135deg,transparent 0 6px,rgba(255,255,255,.38) 6px 9px);"


def tensor_html(tiling: Tiling) -> str:
    pieces = [_gap() if panels is None else _piece(tiling, panels) for panels in tiling.panels()]
    legend = [
        tag("div", "margin-top:3px", markup.type_pills(tiling.layout.type_on([axis])), tag("span", FAINT, meaning))
        for axis, meaning in tiling.legend()
    ]
    return markup.card(
        side_by_side(tag("b", MONO + "font-size:14px", tiling.name), tag("span", FAINT, _summary(tiling)), gap=10),
        tag("div", "margin:8px 0 10px", side_by_side(pieces)),
        tag("div", "font-size:12px", legend),
    )


def tensor_text(tiling: Tiling) -> str:
    rows = []
    for panel in itertools.chain.from_iterable(panels or [None] for panels in tiling.panels()):
        for row, column in itertools.product(panel.rows, panel.columns) if panel else [(None, None)]:
            if panel and row and column:
                ranks = tiling.holders(panel, row, column)
                held = f"rank{'s' * (len(ranks) > 1)} {rank_list(ranks)}"
                term = f"term {position(panel.coords, tiling.axes('P'))}" if tiling.axes("P") else ""
                piece = _piece_name(tiling, panel) if tiling.axes("V") else ""
                rows.append((piece, term, tiling.index(panel, row, column), held))
            elif rows[-1][2] != "...":
                rows.append(("", "", "...", ""))
    legend = [f"{axis}: {meaning}" for axis, meaning in tiling.legend()]
    title = f"{tiling.name} {tiling.layout} on {tiling.mesh}"
    return "\n".join([title, *("  " + line for line in aligned(rows)), *legend])


def _summary(tiling: Tiling) -> str:
    largest = max(math.prod(tiling.layout.largest_shape(shape)) for shape in tiling.shapes.values())
    return f"on {markup.mesh_name(tiling.mesh)}, up to {byte_size(largest * tiling.dtype.itemsize)} a rank"


def _gap() -> Html:
    return tag("div", FAINT + "font-size:18px", "\N{MIDLINE HORIZONTAL ELLIPSIS}")


def _piece_name(tiling: Tiling, panel: Panel) -> str:
    return f"piece {position(panel.coords, tiling.axes('V'))} {list(panel.shape)}"


def _piece(tiling: Tiling, panels: Sequence[Panel | None]) -> Html:
    plus = tag("b", markup.legible(markup.ORANGE) + "font-size:24px", "+")
    drawn: list[Html] = []
    for panel in panels:
        is_later_term = tiling.axes("P") and (panel is None or any(panel.coords[a] for a in tiling.axes("P")))
        drawn += [plus] * bool(is_later_term) + [_gap() if panel is None else _panel(tiling, panel)]
    if not tiling.axes("V") or panels[0] is None:
        return side_by_side(drawn, gap=8)
    name = tag("div", markup.legible(markup.VIOLET) + MONO + "font-size:11px", _piece_name(tiling, panels[0]))
    frame = f"border:1.5px solid {markup.VIOLET}99;border-radius:12px;padding:6px 8px;align-self:flex-start"
    return tag("div", frame, name, side_by_side(drawn, gap=8))


def _panel(tiling: Tiling, panel: Panel) -> Html:
    down, across = tiling.drawn
    parts = [f"dim {dim} = {run}" for dim, run in panel.fixed.items()]
    parts += [f"term {position(panel.coords, tiling.axes('P'))}"] if tiling.axes("P") else []
    corner = f"dim {down} \\ {across}" if len(panel.shape) > 2 else ""
    above = _LABEL + "text-align:center;vertical-align:bottom;padding:0 4px"
    heads = [tag("td", above, label) for label in _labels(panel.columns)]
    rows = [tag("tr", "", tag("td", _LABEL, corner), heads)] if across is not None else []
    for row, label in zip(panel.rows, _labels(panel.rows)):
        head = tag("td", _LABEL + "text-align:right;vertical-align:middle", label if down is not None else "")
        rows.append(tag("tr", "", head, (_tile(tiling, panel, row, column) for column in panel.columns)))
    spacing = 11 if tiling.axes("IR") else 4
    table = tag("table", f"border-collapse:separate;border-spacing:{spacing}px", rows)
    return tag("div", "", table, tag("div", _LABEL + "text-align:center", ", ".join(parts)) if parts else "")


def _labels(runs: Sequence[Run | None]) -> Iterator[Html]:
    """A label for each run: its index range, and its block's number if it is the first run of a block."""
    block = None
    for run in runs:
        opens = run is not None and run.block is not None and run.block != block
        block = run.block if run else block
        yield markup.joined([tag("b", "display:block", f"block {block}") if opens else "", str(run or "")])


def _tile(tiling: Tiling, panel: Panel, row: Run | None, column: Run | None) -> Html:
    centred = "text-align:center;vertical-align:middle;"
    if row is None or column is None:
        return tag("td", centred + FAINT, "\u22ef" if row else "\u22ee" if column else "\u22f1")
    ranks = tiling.holders(panel, row, column)
    # Put a long list of ranks on a line of its own, to keep the row of tiles narrow.
    gap = "\n" if len(ranks) > 2 and len(panel.columns) > 2 else " "
    name = f"rank{'s' * (len(ranks) > 1)}{gap}{rank_list(ranks)}"
    style = f"{centred}border-radius:7px;padding:3px 8px;font-size:11px;white-space:pre;"
    index = tiling.index(panel, row, column)
    if not all(run.size for run in (row, column, *panel.fixed.values())):
        return tag("td", style + FAINT + "border:1.5px dashed rgba(128,128,128,.8)", name, title=index)
    first, *copies = (rank_colour(rank) for rank in ranks if rank is not None)
    style += f"color:{INK};background-color:{first};{_HATCH * bool(tiling.axes('P'))}"
    if copies:
        style += f"box-shadow:{','.join(f'{i * 7 / 2}px {i * 7 / 2}px 0 {c}' for i, c in enumerate(copies[:2], 1))};"
    if numbers := tiling.numbers(panel, row, column):
        width = max(len(number) for values in numbers for number in values)
        text = "\n".join(" ".join(number.rjust(width) for number in values) for values in numbers)
        body = tag("div", MONO + "white-space:pre;font-size:12px;font-weight:600", text)
        return tag("td", style, tag("div", "opacity:.75;font-size:10px", name), body, title=index)
    down, across = tiling.drawn
    scale = 0.6 if tiling.axes("PV") or panel.fixed else 1
    style += (
        f"width:{_length(tiling, column, across, 280 * scale)}px;height:{_length(tiling, row, down, 150 * scale)}px"
    )
    return tag("td", style + ";font-weight:600", name, title=index)


def _length(tiling: Tiling, run: Run, dim: int | None, whole: float) -> int:
    """A tile's length in pixels: proportional to the run's size, but large enough for its label."""
    return 30 if dim is None else max(26, round(whole * run.size / max(shape[dim] for shape in tiling.shapes.values())))
