"""A plan as a picture: the user's source on the left, and beside each line its collectives."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Sequence

import attrs

from shardlang.display import markup
from shardlang.display.listing import MOST_SHOWN, Function, Line, Listing, Total, Traffic
from shardlang.display.markup import FAINT, MONO, RULE, Html, joined, legible, side_by_side, tag
from shardlang.display.reasons import Reason
from shardlang.display.units import byte_size, counted, flop_count

_AXIS_COLOURS = ("#0e9aa7", "#d6489a", "#b98a00", "#6d6af0", "#4c9a2a", "#d1603d", "#3a86c8", "#8d6e63")
_TOKEN = re.compile(r"""#.*|"[^"]*"|'[^']*'|\w+|\s+|.""")
_CELL = "padding:5px 14px 5px 0;vertical-align:top;"
_HEADING = f"{FAINT}font-size:10.5px;letter-spacing:.08em;text-transform:uppercase;font-weight:600;"


def plan_html(plan: Listing) -> str:
    where = f"on {markup.mesh_name(plan.mesh)}, {counted(plan.mesh.ranks, 'rank')}"
    title = side_by_side(tag("b", MONO + "font-size:16px", f"{plan.name}()"), tag("span", FAINT, where), gap=10)
    figures = [
        _figure(f"{plan.count:,}", "collective" + "s" * (plan.count != 1)),
        _figure(byte_size(plan.bytes), "sent by a rank"),
        _figure(byte_size(plan.costs.peak_bytes), "peak memory"),
    ]
    if plan.costs.flops:
        figures.append(_figure(flop_count(plan.costs.flops), f"a rank, redundancy {plan.costs.redundancy:.2f}"))
    totals = tag("table", "border-collapse:collapse;font-size:12px", (_total(plan, t) for t in plan.totals))
    notes = [_note(markup.RED, "Gathered for want of a rule: ", fallback) for fallback in plan.fallbacks]
    notes += [_note(markup.ORANGE, "Gathered: ", gather) for gather in plan.gathers]
    notes += [_note(markup.ORANGE, "Waste at ", waste) for waste in plan.costs.waste]
    if plan.dropped:
        notes.append(_note(markup.ORANGE, "Dropped, because the mesh lacks them: ", ", ".join(plan.dropped)))
    if plan.symbolic:
        notes.append(tag("div", FAINT, f"Symbolic sizes: {plan.symbolic}"))
    headings = (tag("td", _CELL + _HEADING, name) for name in ("", "source and result", "forward", "backward"))
    return markup.card(
        title,
        tag("div", "margin:8px 0 10px", side_by_side(figures, totals, gap=28)),
        notes,
        _table(plan, plan.functions, tag("tr", "", headings)),
        _folded(plan) if plan.folded else "",
    )


def _figure(value: str, meaning: str) -> Html:
    return tag(
        "div", "", tag("div", "font-size:20px;font-weight:700;line-height:1.2", value), tag("div", FAINT, meaning)
    )


def _axis_colour(plan: Listing, axes: Sequence[str]) -> str:
    return _AXIS_COLOURS[plan.mesh.axes.index(axes[0])] if len(axes) == 1 else markup.GREY


def _axis_pill(plan: Listing, axes: Sequence[str]) -> Html:
    style = f"{MONO}background-color:{_axis_colour(plan, axes)};color:#fff;font-weight:700;"
    return tag("span", style + "border-radius:5px;padding:0 6px;font-size:11.5px", ",".join(axes))


def _total(plan: Listing, total: Total) -> Html:
    colour, most = _axis_colour(plan, total.axes), max(1, *(t.bytes for t in plan.totals))
    bars = (
        tag("div", f"width:{round(130 * n / most)}px;height:9px;border-radius:2px;background-color:{colour}{alpha}")
        for n, alpha in ((total.forward, ""), (total.backward, "70"))
    )
    sent = f"{byte_size(total.forward)} forward, {byte_size(total.backward)} backward"
    text = [sent, tag("span", FAINT, f" in {counted(total.count, 'call')}")]
    cells = (_axis_pill(plan, total.axes), tag("div", "display:flex;gap:1px", bars), text)
    return tag(
        "tr", "", (tag("td", "padding:1px 8px 1px 0;vertical-align:middle;white-space:nowrap", c) for c in cells)
    )


def _note(colour: str, what: str, which: str) -> Html:
    style = (
        f"background-color:{colour}1f;border-left:3px solid {colour};border-radius:4px;padding:4px 10px;margin:4px 0"
    )
    return tag("div", style, tag("b", legible(colour), what), tag("span", MONO, which))


def _folded(plan: Listing) -> Html:
    names = ", ".join(map(str, plan.folded))
    summary = tag("summary", FAINT + "cursor:pointer;display:list-item", f"No collectives in {names}")
    return tag("details", f"border-top:{RULE};padding-top:6px;font-size:12px", summary, _table(plan, plan.folded))


def _table(plan: Listing, functions: Sequence[Function], headings: str = "") -> Html:
    rows = (row for function in functions for row in _rows(plan, function))
    return tag("table", "border-collapse:collapse;width:100%;font-size:12px", headings, rows)


def _rows(plan: Listing, function: Function) -> Iterator[Html]:
    place = tag("span", FAINT + "float:right;font-size:11px;margin-left:16px", function.place)
    style = f"{MONO}background-color:rgba(128,128,128,.1);padding:4px 8px;border-top:{RULE}"
    yield tag("tr", "", tag("td", style, place, _code(function.header), colspan=4))
    for line in function.lines:
        number = tag(
            "td", f"{_CELL}{MONO}opacity:.5;text-align:right;padding:5px 10px 5px 8px;width:1%", str(line.source.line)
        )
        phases = (
            tag("td", _CELL + "width:28%", (_traffic(plan, t) for t in line.traffic if t.phase == phase))
            for phase in ("forward", "backward")
        )
        source = _source(attrs.evolve(line, text="# its arguments") if line.text == function.header else line)
        tint = f"background-color:{markup.RED}14;" * bool(line.fallbacks)
        yield tag("tr", f"{tint}border-top:1px solid rgba(128,128,128,.12)", number, source, phases)


def _source(line: Line) -> Html:
    results = [
        tag(
            "div",
            "font-size:11px;margin-top:2px",
            tag("span", MONO + FAINT, f"\u21b3 {name} "),
            markup.type_pills(type),
        )
        for name, type in line.results[:MOST_SHOWN]
    ]
    results += [tag("div", FAINT, f"and {more} more")] if (more := len(line.results[MOST_SHOWN:])) else []
    fallbacks = (tag("div", "margin-top:3px", markup.pill(markup.RED, f"no rule for {op}")) for op in line.fallbacks)
    code = tag("div", MONO + "white-space:pre-wrap;overflow-wrap:anywhere", _code(line.text))
    return tag("td", _CELL + f"padding-left:{2 * line.depth}ch", code, results, fallbacks)


def _traffic(plan: Listing, traffic: Traffic) -> Html:
    times = tag("span", FAINT, f" \N{MULTIPLICATION SIGN}{traffic.count:,}") if traffic.count > 1 else ""
    what = tag("span", "", _axis_pill(plan, traffic.axes), " ", tag("b", MONO, traffic.kind), times)
    size = tag("span", "font-weight:600", byte_size(traffic.bytes))
    if traffic.worst_bytes > traffic.bytes:
        size = tag("span", "", size, tag("span", FAINT, f" (at most {byte_size(traffic.worst_bytes)})"))
    head = tag("div", "display:flex;justify-content:space-between;gap:10px;white-space:nowrap", what, size)
    reasons = [_reason(reason, traffic.axes) for reason in traffic.reasons]
    if more := reasons[MOST_SHOWN:]:
        summary = tag("summary", "cursor:pointer;display:list-item", f"{len(more)} more")
        reasons[MOST_SHOWN:] = [tag("details", "", summary, more)]
    why = tag("div", FAINT + "font-size:10.5px;line-height:1.35;overflow-wrap:anywhere", reasons)
    edge = f"border-left:2px solid {_axis_colour(plan, traffic.axes)};padding-left:7px;margin:0 0 5px"
    return tag("div", edge, head, why)


def _reason(reason: Reason, axes: tuple[str, ...]) -> Html:
    """Renders one reason. The label above it names the axis, so a change on that axis alone omits the axis's name."""
    ends = [str(type[axes[0]] if len(axes) == 1 and tuple(type) == axes else type) for type in reason.change or ()]
    change = [": ", tag("span", MONO + "display:inline-block", " \u2192 ".join(ends))] if ends else []
    return tag("div", "", reason.words("\N{NABLA} "), change)


def _code(text: str) -> Html:
    def token(word: str) -> str:
        if keyword.iskeyword(word):
            return tag("span", legible(markup.VIOLET), word)
        if word[0] in "\"'#":
            return tag("span", FAINT if word[0] == "#" else legible(markup.BLUE), word)
        return word

    return joined(map(token, _TOKEN.findall(text)))
