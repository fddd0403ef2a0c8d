"""Finds a module's repeated layers from its structure, and makes a copy that has only a few of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
from torch import nn

from shardlang import compat
from shardlang.planner.abstract import meta_copy

_LISTS = (nn.ModuleList, nn.Sequential)
_FEWEST_DROPPED = 3
"""Dropping fewer layers than this saves too little to be worth any error."""


@attrs.frozen
class Stack:
    """A list of layers. From the one at `start` on, a block of `period` layers comes `count` times."""

    names: tuple[str, ...]
    start: int
    period: int
    count: int

    def block(self, index: int) -> tuple[str, ...]:
        return self.names[self.start + index * self.period :][: self.period]

    @property
    def dropped(self) -> int:
        """How many of the last blocks the short copy leaves out. Its second block stands for those."""
        # The first and the last that are kept differ from the rest in what overlaps with them.
        spare = self.count - (4 if self.period == 1 else 3)
        return spare if spare * self.period >= _FEWEST_DROPPED else 0


class Layers:
    """The `short` copy of a module, and how its layers stand for those of the module."""

    def __init__(self, module: nn.Module, shorten: bool = True) -> None:
        self.short = meta_copy(module)
        stacks = list(_stacks(self.short, ""))
        self.shortened = [stack for stack in stacks if shorten and stack.dropped]
        self.names = [name for stack in stacks for name in stack.names if _has_weights(self.short, name)]
        """The module's layers that have parameters, in order."""
        self.twins = {
            name: twin
            for stack in self.shortened
            for index in range(stack.count - stack.dropped, stack.count)
            for name, twin in zip(stack.block(index), stack.block(1))
        }
        """For each layer that is left out, the one that stands for it."""
        self.kept = [name for name in self.names if name not in self.twins]
        self.stand_ins = list(self.kept)
        """A kept layer for each of `names`. The last of a list stands for the last, since both border on the rest."""
        for stack in self.shortened:
            block = [name for name in stack.block(1) if name in self.kept]
            at = self.stand_ins.index(block[0])
            self.stand_ins[at:at] = block * stack.dropped
        for name in self.twins:
            # The others keep their names, which `del` on the list would change.
            parent, _, key = name.rpartition(".")
            del vars(self.short.get_submodule(parent))[compat.SUBMODULES][key]

    def twin(self, name: str) -> str:
        """The name in the short copy of what stands for one of the module's weights or submodules."""
        ends = [at for at, letter in enumerate(f"{name}.") if letter == "."]
        return next((self.twins[name[:at]] + name[at:] for at in ends if name[:at] in self.twins), name)


def _has_weights(module: nn.Module, path: str) -> bool:
    return any(True for _ in module.get_submodule(path).parameters())


def _stacks(module: nn.Module, prefix: str) -> Iterator[Stack]:
    """The outermost lists in which layers with parameters repeat, or failing that, the outermost lists of layers."""
    children = {prefix + name: child for name, child in module.named_children()}
    inner = [stack for name, child in children.items() for stack in _stacks(child, f"{name}.")]
    is_called = all(type(child).forward is not nn.Module.forward for child in children.values())
    if not isinstance(module, _LISTS) or len(module) != len(children) or not is_called:
        yield from inner
        return
    weighted = [_has_weights(child, "") for child in children.values()]
    start, period, count = _longest_run(list(map(_structure, children.values())), weighted)
    if count > 1 or (sum(weighted) > 1 and not any(stack.count > 1 for stack in inner)):
        yield Stack(tuple(children), start, period, count)
    else:
        yield from inner


def _structure(layer: nn.Module) -> tuple[Any, ...]:
    """What layers that cost the same have in common. Numbers are left out, since many hold their own index."""
    settings = tuple(
        (name, type(part), *((key, x) for key, x in vars(part).items() if isinstance(x, bool | str | None)))
        for name, part in layer.named_modules()
    )
    return settings, tuple((name, x.shape, x.dtype, x.requires_grad) for name, x in layer.named_parameters())


def _longest_run(structures: Sequence[Hashable], weighted: Sequence[bool]) -> tuple[int, int, int]:
    """The start, the period and the count of the run of equal blocks in which the most layers repeat an earlier one."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(structure, len(numbers)) for structure in structures]
    best, most = (0, 1, 1), 0
    for period in range(1, len(kinds) // 2 + 1):
        matched = 0
        for start in reversed(range(len(kinds) - period)):
            matched = matched + 1 if kinds[start] == kinds[start + period] else 0
            repeated = matched // period * period
            is_better = repeated > most or (repeated == most > 0 and period == best[1])
            if is_better and any(weighted[start : start + period]):
                best, most = (start, period, matched // period + 1), repeated
    return best
