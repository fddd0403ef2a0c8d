"""Formats sizes, durations, shapes and tables for display."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

_K = TypeVar("_K")
_T = TypeVar("_T")


def byte_size(n: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if n < 1024:
            return f"{n:.0f} B" if unit == "B" else f"{n:.1f} {unit}"
        n /= 1024
    return f"{n:.1f} TiB"


def flop_count(n: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if n < 1000:
            return f"{n:.{bool(prefix):d}f} {prefix}FLOP"
        n /= 1000
    return f"{n:.1f} PFLOP"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds else "0 s"


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def tensor_name(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def some(n: int, most: int) -> list[int | None]:
    """`range(n)` as a list, if `n <= most`. Otherwise the first few positions, None for a gap, and the last."""
    return list(range(n)) if n <= most else [*range(min(most - 2, 4)), None, n - 1]


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Formats rows as lines with aligned columns. The columns in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    pads = [str.rjust if column in right else str.ljust for column in range(len(widths))]
    return ["  ".join(pad(cell, n) for pad, cell, n in zip(pads, row, widths) if n).rstrip() for row in rows]
