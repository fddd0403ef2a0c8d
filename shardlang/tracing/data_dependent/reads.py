"""How a trace asks for the values of a tensor. The cache, which can run code, answers."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang.errors import Source
from shardlang.graph.nodes import Value
from shardlang.language.sizes import as_dimension, pinned
from shardlang.tracing.builder import Trace


class Interrupt(BaseException):
    """Ends a trace early. It is no `Exception`, so that the user's code does not catch it."""


class NeedsReader(Interrupt):
    """The function reads a value, so it must be traced again with a reader."""


@attrs.frozen(eq=False)
class Read:
    """A request for the contents of a value that is whole, or a rank's own piece."""

    value: Value
    what: str
    source: Source
    assumed: Any = None
    """The answer to plan with where tensors have no data, as a number or a list. None if there is no safe one."""
    private: Sequence[str] = ()
    """Whether ranks go on alike, whatever each reads: the user's code does not see it, or only drops a mask."""

    @property
    def site(self) -> str:
        """Tells it from the function's other reads, in any trace."""
        return f"{self.what} at {self.source.file}:{self.source.line}"

    def __str__(self) -> str:
        return f"{self.what} at {self.source}"


@attrs.define(eq=False)
class Reads:
    """What a trace that may read values keeps track of."""

    answer: Callable[[Read], torch.Tensor] | None = None
    """Gives the values on the CPU. A first trace has none, so that a function with no read pays nothing for them."""
    integers: Callable[[int | None], list[Any]] | None = None
    """Gives the latest answer as a flat list, in which the numbers from some bound on may be symbols."""
    depth: int = 0
    """The `Trace.depth` of the code that may read. Deeper code is a decomposition, which has a way without reads."""
    tracers: list[weakref.ref[Any]] | None = None
    """Those that still exist tell which values the function may go on to use."""
    interrupt: type[Interrupt] | None = None
    """PyTorch's argument parser swallows exceptions, so this is raised again when the function ends."""
    has_read: bool = False
    holding: set[Value] = attrs.Factory(set)
    """The conditions of assertions. Where tensors have no data, they are taken to be true."""
    counts: dict[Value, int] = attrs.Factory(dict)
    """How many elements each mask selects, so that a second use of it is no second read."""


def makes_masks(file: str) -> bool:
    """Whether it is the code in which transformers makes masks. It reads only to drop one that hides nothing."""
    return file.endswith(os.path.join("transformers", "masking_utils.py"))


def may_read(trace: Trace, within: int = 0) -> bool:
    """Whether the running code may read values, or with `within=1` the caller of the op that is being traced."""
    return trace.reads is not None and trace.depth - within <= trace.reads.depth


@contextlib.contextmanager
def reading_allowed(trace: Trace) -> Iterator[None]:
    """Lets the code that stands in for an op read values, as the user's own may."""
    reads = trace.reads or Reads()
    outer, reads.depth = reads.depth, trace.depth
    try:
        yield
    finally:
        reads.depth = outer


def values_of(trace: Trace, value: Value, what: str, assumed: Any = None, private: Sequence[str] = ()) -> torch.Tensor:
    """The contents of `value` as a real tensor on the CPU. A split or pending value is made whole first."""
    reads = trace.reads
    assert reads is not None
    try:
        if reads.interrupt or reads.answer is None:
            raise (reads.interrupt or NeedsReader)()
        if not trace.depth:
            trace.source = Source.here()
        reads.has_read = True
        assumed = True if value in reads.holding else assumed
        # Python is about to see how many elements there are, and how they nest.
        pinned(value.shape)
        apart = value.layout.axes("SPA")
        whole = value.layout.with_kind(apart, "I")
        reason = f"{what} reads it: {value.layout.type_on(apart)} to {whole.type_on(apart)}"
        value = trace.convert(value, whole, reason, f'Read sl.reshard(..., "{whole.type_on(apart)}").')
        private = trace.mesh.axes if makes_masks(trace.source.file) else private
        return reads.answer(Read(value, what, trace.source, assumed, private))
    except Interrupt as interrupt:
        reads.interrupt = type(interrupt)
        raise


def sizes_of(trace: Trace, value: Value, what: str, assumed: Any = None, private: Sequence[str] = ()) -> list[int]:
    """Reads a few integers that are the sizes of an op's results."""
    values_of(trace, value, what, assumed, private)
    return [as_dimension(n) for n in trace.reads.integers(2)]


def integers_of(trace: Trace, value: Value, what: str) -> Any:
    """`tolist()` of a few integers. They are symbols if they change between calls, like those among the arguments."""
    values_of(trace, value, what)
    nested = trace.reads.integers(None)
    for n in map(int, reversed(value.shape)):
        nested = [nested[start : start + n] for start in range(0, len(nested), n)]
    return nested[0]
