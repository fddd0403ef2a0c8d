"""Keeps pickles from earlier releases readable. Some classes have moved since, and some have gained fields."""

from __future__ import annotations

import sys
from typing import Any

import attrs

from shardlang.communication import backend, simulator
from shardlang.graph.nodes import Bucket, Finish, Graph, Op, Regather, Release, Reshard, Start
from shardlang.graph.transfers import Transfer
from shardlang.graph.tuning import Tuning
from shardlang.language.placement import Placement

sys.modules.update({"shardlang.runtime.backend": backend, "shardlang.runtime.simulator": simulator})


def _default_missing_fields(kind: Any) -> None:
    set_state = kind.__setstate__
    fields = [field for field in attrs.fields(kind) if field.default is not attrs.NOTHING]
    defaults = {f.name: f.default.factory() if hasattr(f.default, "factory") else f.default for f in fields}
    kind.__setstate__ = lambda self, state: set_state(self, defaults | state)


for _kind in (Graph, Op, Reshard, Bucket, Start, Finish, Release, Regather, Transfer, Tuning, Placement):
    _default_missing_fields(_kind)
