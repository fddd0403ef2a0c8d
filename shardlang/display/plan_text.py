"""The plain-text form of a plan."""

from __future__ import annotations

from shardlang.display.listing import Listing, Traffic
from shardlang.display.units import aligned, byte_size, counted


def plan_text(plan: Listing) -> str:
    summary = f"{counted(plan.count, 'collective')}, {byte_size(plan.bytes)} from each rank"
    out = [f"Plan of {plan.name}() on {plan.mesh}: {summary}"]
    out += [f"! Gathered for want of a rule: {fallback}" for fallback in plan.fallbacks]
    out += [f"! Dropped, because the mesh lacks them: {', '.join(plan.dropped)}"] if plan.dropped else []
    lines = [line for function in plan.functions for line in function.lines]
    cells = [_cells(traffic) for line in lines for traffic in line.traffic]
    rows = iter(aligned(cells, right=(3, 4)))
    for line in lines:
        out += ["", f"{line.source}  {line.text}"]
        out += [f"    = {name} {type}" for name, type in line.results]
        for traffic in line.traffic:
            row = next(rows)
            out += [f"    {' ' * len(row) if i else row}  {reason}" for i, reason in enumerate(traffic.reasons)]
    if plan.folded:
        out += ["", f"No collectives in {', '.join(f.name + '()' if f.name else f.place for f in plan.folded)}"]
    totals = [(",".join(t.axes), f"{t.count:,}", byte_size(t.forward), byte_size(t.backward)) for t in plan.totals]
    out += ["", *aligned([("axis", "collectives", "forward", "backward"), *totals], right=(1, 2, 3))] if totals else []
    return "\n".join([*out, "", f"Peak memory of a rank: {byte_size(plan.peak_bytes)}"])


def _cells(traffic: Traffic) -> tuple[str, ...]:
    times = f"x{traffic.count:,}" if traffic.count > 1 else ""
    return traffic.phase, traffic.kind, ",".join(traffic.axes), times, byte_size(traffic.bytes)
