"""The plain-text form of a plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardlang.display.listing import MOST_SHOWN, Line, Listing, Traffic
from shardlang.display.units import aligned, byte_size, counted, flop_count


def plan_text(plan: Listing, senders: str = "each rank") -> str:
    summary = f"{counted(plan.count, 'collective')}, {byte_size(plan.bytes)} from {senders}"
    out = [f"Plan of {plan.name}() on {plan.mesh}: {summary}"]
    out += [f"Symbolic sizes: {plan.symbolic}"] if plan.symbolic else []
    out += [f"! Gathered for want of a rule: {fallback}" for fallback in plan.fallbacks]
    out += [f"! Gathered: {gather}" for gather in plan.gathers]
    out += [f"! Waste at {waste}" for waste in plan.costs.waste]
    out += [f"! Dropped, because the mesh lacks them: {', '.join(plan.dropped)}"] if plan.dropped else []
    lines = [line for function in plan.functions for line in function.lines]
    rows = iter(aligned([_cells(traffic) for line in lines for traffic in line.traffic], right=(3, 4)))
    for before, line in zip([None, *lines], lines):
        heads_this_line = before is not None and not before.results and not before.eventful
        out += [""] * (not heads_this_line) + list(_line(line, rows))
    out += ["", f"No collectives in {', '.join(map(str, plan.folded))}"] if plan.folded else []
    totals = [(",".join(t.axes), f"{t.count:,}", byte_size(t.forward), byte_size(t.backward)) for t in plan.totals]
    out += ["", *aligned([("axis", "collectives", "forward", "backward"), *totals], right=(1, 2, 3))] if totals else []
    costs = plan.costs
    work = (
        f"Work of a rank: {flop_count(costs.flops)}; all ranks do {costs.redundancy:.2f} times the work of one device"
    )
    return "\n".join([*out, "", *[work] * bool(costs.flops), f"Peak memory of a rank: {byte_size(costs.peak_bytes)}"])


def _line(line: Line, rows: Iterator[str]) -> Iterator[str]:
    """`rows` gives the aligned columns of each of the line's collectives in turn."""
    yield from _hanging(f"{line.source}{'    ' * line.depth}", line.text.splitlines())
    yield from (f"    = {result}" for result in _cut([f"{name} {type}" for name, type in line.results]))
    for traffic in line.traffic:
        bound = [f"at an even load; at most {byte_size(traffic.worst_bytes)}"] * (traffic.worst_bytes > traffic.bytes)
        yield from _hanging(f"    {next(rows)}", [*bound, *_cut([str(reason) for reason in traffic.reasons])])


def _hanging(head: str, lines: Sequence[str]) -> Iterator[str]:
    return (f"{' ' * len(head) if index else head}  {line}" for index, line in enumerate(lines))


def _cut(items: list[str]) -> list[str]:
    more = len(items) - MOST_SHOWN
    return items if more <= 1 else [*items[:MOST_SHOWN], f"and {more:,} more"]


def _cells(traffic: Traffic) -> tuple[str, ...]:
    times = f"x{traffic.count:,}" if traffic.count > 1 else ""
    return traffic.phase, traffic.kind, ",".join(traffic.axes), times, byte_size(traffic.bytes)
