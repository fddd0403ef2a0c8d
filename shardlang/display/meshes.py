"""A mesh as a picture: its last two axes as a grid of ranks, and one grid for each position along the others."""

from __future__ import annotations

from shardlang.display import markup
from shardlang.display.markup import FAINT, INK, MONO, Html, side_by_side, tag
from shardlang.display.tiling import position
from shardlang.display.units import counted, some
from shardlang.language.mesh_shape import Coords, MeshShape

_LABEL = f"{MONO}{FAINT}font-size:11px;white-space:nowrap;text-align:center;vertical-align:middle"


def mesh_html(mesh: MeshShape, kind: str, rank: int) -> str:
    """`rank` is this process's, and is marked on a distributed mesh."""
    outer = MeshShape(mesh.axes[:-2], mesh.sizes[:-2])
    own = rank if kind == "distributed" else None
    grids = [
        tag("div", FAINT, "\u22ef") if i is None else _grid(mesh, outer.coords(i), own) for i in some(outer.ranks, 4)
    ]
    summary = f"{counted(mesh.ranks, 'rank')}, {kind}" + ("" if own is None else f"; this is rank {own}")
    title = side_by_side(tag("b", MONO + "font-size:14px", markup.mesh_name(mesh)), tag("span", FAINT, summary), gap=10)
    return markup.card(title, tag("div", "margin-top:8px", side_by_side(grids)))


def _grid(mesh: MeshShape, outer: Coords, own: int | None) -> Html:
    down, across = ("", *mesh.axes)[-2:]
    columns = some(mesh.size(across), 8)
    heads = (tag("td", _LABEL, "" if column is None else f"{across}={column}") for column in columns)
    rows = [tag("tr", "", tag("td", ""), heads)]
    for row in some(mesh.size(down), 8) if down else [0]:
        cells = [tag("td", _LABEL + ";text-align:right", f"{down}={row}" if down and row is not None else "")]
        for column in columns:
            if row is None or column is None:
                cells.append(tag("td", _LABEL, "\u22ee" if row is None else "\u22ef"))
            else:
                cells.append(_rank(mesh.rank({**outer, down: row, across: column}), own))
        rows.append(tag("tr", "", cells))
    table = tag("table", "border-collapse:separate;border-spacing:4px", rows)
    return tag("div", "", table, tag("div", _LABEL, position(outer, list(outer))))


def _rank(rank: int, own: int | None) -> Html:
    style = f"background-color:{markup.rank_colour(rank)};color:{INK};border-radius:7px;width:48px;height:34px;"
    style += f"outline:2px solid {markup.RED};" * (rank == own)
    return tag("td", style + "text-align:center;vertical-align:middle;font-weight:600;font-size:12px", str(rank))
