"""`param_dtype`: a module's parameters, and the arguments of its `forward`, in another dtype than they are stored."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.graph.nodes import Value
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.tracer import Tracer


class Casts:
    """Casts tensors of floats to one dtype. Each is cast once, so that the cast can become part of its all-gather."""

    def __init__(self, trace: Trace, dtype: torch.dtype | None) -> None:
        self.trace, self.dtype = trace, dtype
        self._done: dict[tuple[Value, int], Tracer] = {}

    def __call__(self, x: Any) -> Any:
        if self.dtype is None or not isinstance(x, Tracer):
            return x
        return self._cast(x)

    @unobserved
    def _cast(self, x: Tracer) -> Tracer:
        # Quantised weights stay as they are, in float8 as in integers.
        if x.dtype == self.dtype or not x.dtype.is_floating_point or x.dtype.itemsize == 1:
            return x
        # A cast from another checkpoint would be kept in memory.
        for region in (0, self.trace.region):
            if (cast := self._done.get((x.value, region))) is not None:
                return cast
        # The first use may be under `no_grad`, and a later one not.
        with torch.set_grad_enabled(self.trace.grad_enabled):
            cast = self._done[x.value, self.trace.region] = x.to(self.dtype)  # type: ignore[assignment]
        assert isinstance(cast, Tracer)
        cast.memory.owner, cast.marked = x.memory.owner, x.marked
        return cast
