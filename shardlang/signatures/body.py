"""Runs a `shard_fn`'s body inside a trace, and enforces its signature on the arguments and results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from shardlang import trees
from shardlang.errors import Source, refuse
from shardlang.graph.tuning import Tuning
from shardlang.language.types import Type
from shardlang.signatures.signature import Signature
from shardlang.tracing.builder import Options, Trace
from shardlang.tracing.call_hook import observed, unobserved
from shardlang.tracing.vmap import batch_of, typed_as


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor)


def verbatim(text: str) -> str:
    """Escapes braces, so that `str.format` leaves the text unchanged."""
    return text.replace("{", "{{").replace("}", "}}")


@attrs.frozen(eq=False)
class Body:
    """A function with its signature and options."""

    function: Callable[..., Any]
    signature: Signature
    options: Options
    tuning: Tuning = attrs.field(factory=Tuning)
    builtin: bool = False
    """Whether it is one of shardlang's own ops, which users call outside their functions."""
    plain_results: bool = False
    """Whether a result that is whole, or this process's own piece, is returned as a plain tensor."""
    piece_axes: tuple[str, ...] = ()
    """The axes along which each process goes on with its own batch, so a plain result's gradients are summed."""
    keeps_pending: bool = False
    """Whether a result that is `P` stays so, although the signature does not say it."""

    @unobserved
    def enter(self, trace: Trace, args: Any, kwargs: Any) -> Any:
        """Inlines a call of the function into `trace`. Arguments may be tracers, or real tensors."""
        name, call_site = self.signature.name, Source.here()
        typed: dict[tuple[int, Type | None], Any] = {}

        def argument(leaf: Any, wanted: Type | None, path: str) -> Any:
            if not is_tensor(leaf):
                return leaf
            trace.source, subject = call_site, f"argument {path} of {name}()"
            mismatch = f"The {verbatim(subject)} is {{}}, but its signature says {{}}."
            if (key := (id(leaf), wanted)) not in typed:
                typed[key] = typed_as(trace, leaf, wanted or Type(), subject, mismatch, parameter=True)
            return typed[key]

        def result(leaf: Any, wanted: Type | None, path: str) -> Any:
            if not is_tensor(leaf):
                return leaf
            tracer, which = batch_of(trace, leaf)[0], path.removeprefix("result")
            trace.source = trace.origins.get(tracer.value, self.signature.source)
            mismatch = f"{verbatim(name + '()' + which)} returns {{}}, but its signature says {{}}."
            return typed_as(trace, leaf, wanted or Type(), f"{path} of {name}()", mismatch)

        outer, trace.options = trace.options, self.options.within(trace.options)
        try:
            bound = self.signature.bind(args, kwargs, argument)
            containers = [(path, *found) for path, value in bound.arguments.items() for found in _containers(value)]
            returned = observed(self.function, *bound.args, **bound.kwargs)
            self._check_unchanged(containers, returned)
            return trees.map_with_prefix(result, returned, self.signature.result, "result")
        finally:
            trace.options = outer

    def _check_unchanged(self, containers: list[tuple[str, Any, trees.Branch]], returned: Any) -> None:
        """Refuses a function that changes a container argument without returning it.

        The function receives copies of its lists and dicts, so its caller would not see the change.
        """
        results = {id(container) for container, _ in _containers(returned)}
        for path, container, before in containers:
            now = trees.branch(container) or before
            same = list(now.keys) == list(before.keys) and all(map(operator.is_, now.children, before.children))
            if not same and id(container) not in results:
                what = f"{self.signature.name}() changes a {type(container).__name__} in its argument {path}."
                advice = "Its caller would not see that. Return the new value, or change a copy."
                raise refuse(what, advice, self.signature.source)


def _containers(tree: Any) -> Iterator[tuple[Any, trees.Branch]]:
    """Yields each container in a pytree, with a snapshot of its children."""
    if level := trees.branch(tree):
        yield tree, attrs.evolve(level, children=list(level.children))
        for child in level.children:
            yield from _containers(child)
