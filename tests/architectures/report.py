"""Counts the sweep's results, and writes them into the manual."""

import collections

from tests.architectures.sweep import CRASHED, FLAT, RIGHT, WRONG


def fails(result):
    return result.get("verdict") in (WRONG, CRASHED)


def falls_short(result):
    return result["built"] and (result.get("verdict") != RIGHT or result.get("scaling") != FLAT)


def summary(results):
    counts = collections.Counter(r.get(key) for r in results.values() for key in ("verdict", "scaling"))
    return f"{counts}, {sum(r['seconds'] for r in results.values()):.0f} s"
