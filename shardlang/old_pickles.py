"""Keeps pickles from earlier releases readable. A pickle names each class by its module, and some have moved since."""

from __future__ import annotations

import sys

from shardlang.communication import backend, simulator

sys.modules.update({"shardlang.runtime.backend": backend, "shardlang.runtime.simulator": simulator})
