"""The numbers of a call, which are its tensors' sizes and its integers, and which of them a trace makes symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import torch

from shardlang import trees
from shardlang.language.layout import Shape
from shardlang.language.sizes import SizeEnv, Values, as_dimension
from shardlang.runtime.spec import Spec

Numbers = tuple[int, ...]
"""A call's numbers as one rank sees them, in the order of the arguments. A *position* is an index into them."""


def split_key(key: Sequence[Any], ranks: int) -> tuple[Hashable, list[Numbers]]:
    """A cache key without its numbers, and the numbers of each of the local `ranks`."""
    rest: list[Any] = []
    shapes: list[Sequence[Shape]] = []
    for part in key:
        kind = type(part)
        if kind is Spec:
            rest.append(part.without_sizes)
            shapes.append(part.shapes)
        elif kind is not tuple or len(part) < 2:
            rest.append(part)
        elif part[0] is int:
            rest.append(int)
            shapes.append((part[1:],))
        elif type(part[1]) is torch.Size and issubclass(part[0], torch.Tensor):
            rest.append((part[0], len(part[1]), part[2:]))
            shapes.append((part[1],))
        else:
            rest.append(part)
    return tuple(rest), [tuple([n for own in shapes for n in own[rank % len(own)]]) for rank in range(ranks)]


def _getter(positions: Sequence[int]) -> Callable[[Numbers], Numbers]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda numbers: tuple([numbers[position] for position in positions])


@attrs.frozen
class _Integer:
    """The place of an integer among a call's arguments."""

    position: int


class Symbols:
    """The symbols that an entry's traces have for a call's numbers. The other numbers stay as they were when traced."""

    def __init__(self, groups: Sequence[Sequence[int]], numbers: Sequence[Numbers]) -> None:
        """Each of `groups` has the positions of one symbol."""
        self.groups, self._numbers = groups, numbers
        self._symbol_at = {position: symbol for symbol, group in enumerate(groups) for position in group}
        fixed = [position for position in range(len(numbers[0])) if position not in self._symbol_at]
        shared = [(group[0], position) for group in groups for position in group[1:]]
        self._values, self._fixed = _getter([group[0] for group in groups]), _getter(fixed)
        self._firsts, self._others = _getter([a for a, _ in shared]), _getter([b for _, b in shared])
        self.integers: dict[str, int] = {}
        """The symbol of each integer argument that has one, by its path."""
        self._traced = [self._fixed(own) for own in numbers]

    def values(self, numbers: Sequence[Numbers]) -> list[Values] | None:
        """The symbols' values on each local rank, or None if the symbols cannot express these numbers."""
        for own, traced in zip(numbers, self._traced):
            if self._fixed(own) != traced or self._firsts(own) != self._others(own):
                return None
        return [self._values(own) for own in numbers]

    def apply(
        self, sizes: SizeEnv, tree: Any, shape_of: Callable[[Any], tuple[str, Shape] | None], bind: Callable[..., Any]
    ) -> tuple[Any, list[Shape]]:
        """Makes the symbols in `sizes`. Returns `tree` with symbolic integers, and the shape of each of its tensors.

        Args:
            tree: A call's `(args, kwargs)`.
            shape_of: Gives the name and the shape of a leaf that stands for a tensor, and None for any other.
            bind: The signature's `bind`, which finds the names of the integers.
        """
        numbers: list[int] = []
        labels: dict[int, str] = {}
        spans: list[range] = []

        def number(leaf: Any) -> Any:
            if type(leaf) is int:
                numbers.append(leaf)
                return _Integer(len(numbers) - 1)
            if found := shape_of(leaf):
                spans.append(range(len(numbers), len(numbers) + len(found[1])))
                labels.update({position: f"{found[0]}.shape[{dim}]" for dim, position in enumerate(spans[-1])})
                numbers.extend(found[1])
            return leaf

        def name(leaf: Any, _: Any, path: str) -> Any:
            if isinstance(leaf, _Integer) and leaf.position in self._symbol_at:
                labels[leaf.position], self.integers[path] = path, self._symbol_at[leaf.position]
            return leaf

        marked = trees.map_leaves(number, tree)
        bind(*marked, name)
        if tuple(numbers) not in self._numbers:
            raise RuntimeError("The numbers in a call's key are not those of its arguments")
        made = [sizes.symbol(numbers[group[0]], labels[group[0]]) for group in self.groups]
        now = [made[self._symbol_at[at]] if at in self._symbol_at else n for at, n in enumerate(numbers)]
        shapes = [tuple(as_dimension(now[position]) for position in span) for span in spans]
        return trees.map_leaves(lambda leaf: now[leaf.position] if isinstance(leaf, _Integer) else leaf, marked), shapes


class SizeHistory:
    """The numbers at which calls that are otherwise alike have been traced.

    A number is symbolic once it has had two values. Numbers that have always been equal share a symbol.
    """

    def __init__(self, numbers: Sequence[Numbers]) -> None:
        self._first = list(zip(*numbers))
        self._changed: set[int] = set()
        self._classes = [0] * len(self._first)
        self._pinned: dict[int, int] = {}
        """For each position whose symbol the function pinned, how many traces have been made since."""
        self._refine(self._first)

    def _refine(self, columns: Sequence[Any]) -> None:
        classes: dict[Any, int] = {}
        self._classes = [classes.setdefault(pair, len(classes)) for pair in zip(self._classes, columns)]

    def symbols_for(self, numbers: Sequence[Numbers]) -> Symbols | None:
        """Notes a call that is about to be traced. None if none of its numbers is to be symbolic."""
        columns = list(zip(*numbers))
        self._changed.update(at for at, (first, now) in enumerate(zip(self._first, columns)) if first != now)
        self._refine(columns)
        groups: dict[int, list[int]] = {}
        for position in sorted(self._changed):
            # A pinned symbol only slows tracing. It is still tried now and then, as the pin may be in a branch.
            since = self._pinned.get(position, 0)
            if since & (since - 1):
                self._pinned[position] += 1
            else:
                groups.setdefault(self._classes[position], []).append(position)
        return Symbols(list(groups.values()), numbers) if groups else None

    def note_pins(self, symbols: Symbols, pinned: set[int]) -> None:
        """Takes the numbers of the `symbols` that the trace has pinned."""
        for symbol, group in enumerate(symbols.groups):
            for position in group:
                self._pinned[position] = self._pinned.get(position, 0) + 1 if symbol in pinned else 0
