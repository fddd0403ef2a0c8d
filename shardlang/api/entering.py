"""Runs a `shard_fn`'s body inside a trace, holding its arguments and results to its signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch

from shardlang import trees
from shardlang.api.signature import Signature
from shardlang.errors import Source
from shardlang.graph.tuning import Tuning
from shardlang.language.types import Type
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.builder import Options, Trace
from shardlang.tracing.lifting import lift
from shardlang.tracing.retyping import enforce


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | Sharded)


def verbatim(text: str) -> str:
    """Text that `str.format` leaves as it is."""
    return text.replace("{", "{{").replace("}", "}}")


@attrs.frozen(eq=False)
class Body:
    """A function with its signature and options."""

    function: Callable[..., Any]
    signature: Signature
    options: Options
    tuning: Tuning = attrs.field(factory=Tuning)

    def enter(self, trace: Trace, args: Any, kwargs: Any) -> Any:
        """Inlines the function. Its arguments may be tracers or tensors from outside."""
        name, call_site = self.signature.name, Source.here()
        typed: dict[tuple[int, Type | None], Any] = {}

        def argument(leaf: Any, wanted: Type | None, path: str) -> Any:
            if not is_tensor(leaf):
                return leaf
            trace.source, subject = call_site, f"argument {path} of {name}()"
            mismatch = f"The {verbatim(subject)} is {{}}, but its signature says {{}}."
            if (key := (id(leaf), wanted)) not in typed:
                typed[key] = enforce(trace, lift(trace, leaf), wanted or Type(), subject, mismatch, parameter=True)
            return typed[key]

        def result(leaf: Any, wanted: Type | None, path: str) -> Any:
            if not is_tensor(leaf):
                return leaf
            tracer, which = lift(trace, leaf), path.removeprefix("result")
            trace.source = trace.origins.get(tracer.value, self.signature.source)
            mismatch = f"{verbatim(name + '()' + which)} returns {{}}, but its signature says {{}}."
            return enforce(trace, tracer, wanted or Type(), f"{path} of {name}()", mismatch)

        outer, trace.options = trace.options, self.options.within(trace.options)
        try:
            bound = self.signature.bind(args, kwargs, argument)
            returned = self.function(*bound.args, **bound.kwargs)
            return trees.map_with_prefix(result, returned, self.signature.result, "result")
        finally:
            trace.options = outer
