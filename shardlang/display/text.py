"""The plain-text form of a plan."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from shardlang.graph.collective import Collective


def byte_size(n: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if n < 1024:
            return f"{n:.0f} B" if unit == "B" else f"{n:.1f} {unit}"
        n /= 1024
    return f"{n:.1f} TiB"


def plan_table(title: str, records: Sequence[Collective], fallbacks: Sequence[str], dropped: Sequence[str]) -> str:
    """Equal records fold into one row."""
    rows = [("phase", "collective", "axes", "count", "bytes each", "source", "reason")]
    for c, count in collections.Counter(records).items():
        rows.append((c.phase, c.kind, ",".join(c.axes), str(count), byte_size(c.bytes), c.source, c.reason))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"Plan of {title}: {len(records)} collectives, {byte_size(sum(r.bytes for r in records))} from each rank"]
    if records:
        lines += ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    lines += [f"Gathered for want of a rule: {fallback}" for fallback in dict.fromkeys(fallbacks)]
    if dropped:
        lines.append(f"Dropped, because the mesh lacks them: {', '.join(dropped)}")
    return "\n".join(lines)
