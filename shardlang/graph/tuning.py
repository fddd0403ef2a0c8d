"""The options of `shard_fn` that change how a graph runs, and never what it computes."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True)
class Tuning:
    pass
