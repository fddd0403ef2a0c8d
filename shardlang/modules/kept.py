"""Makes a tensor that `forward` or a hook keeps, such as an auxiliary loss, one more result of the call.

The trace notes where a tracer was stored, and undoes the store. After each call, the real tensor is stored there.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import compat, trees
from shardlang.cache.keys import flatten
from shardlang.errors import is_users, refuse
from shardlang.modules.objects import Objects, is_ours
from shardlang.modules.retrace import Retrace
from shardlang.tracing.builder import Trace
from shardlang.tracing.tracer import Tracer

_DEPTH = 6
"""How many references are followed from a module. `hooks[i].__self__.records["name"]` takes four."""
_MOST_ITEMS = 1024
"""The items of a longer container are not searched for further containers."""
_MISSING = object()


class _Placeholder(torch.Tensor):
    """Stands for a tensor that the last call kept, so that the guards see the same object in every call."""

    is_placeholder = True


with compat.plain_eager():
    _PLACEHOLDER = torch.empty(()).as_subclass(_Placeholder)


class _Cell:
    """A closure's variable as a dict with one key."""

    __slots__ = ("cell",)

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def items(self) -> Iterator[tuple[None, Any]]:
        with contextlib.suppress(ValueError):
            yield None, self.cell.cell_contents

    def __getitem__(self, key: None) -> Any:
        return next(self.items(), (None, _MISSING))[1]

    def __setitem__(self, key: None, value: Any) -> None:
        self.cell.cell_contents = value

    def __delitem__(self, key: None) -> None:
        del self.cell.cell_contents


@attrs.frozen(eq=False, repr=False)
class Place:
    """Where a value was stored: `holder[key]`, or for a list its end, after `key` items were taken off."""

    holder: Any
    key: Any


@attrs.frozen(eq=False, repr=False)
class _WeightItself:
    """A weight that was stored as it is, as `nn.LSTM` lists its own. It need not pass through the call."""

    value: Any


def _is_list(holder: Any) -> bool:
    return isinstance(holder, list | collections.deque)


def _leaves(value: Any) -> list[Any]:
    return list(trees.leaves(Objects().pack(value)))


class Snapshot:
    """Notes the containers that `roots` reach. On exit, `stores` has each place that gained a tracer, and its value."""

    def __init__(self, trace: Trace, roots: Sequence[Any], kept: KeptTensors) -> None:
        self.stores: list[tuple[Place, Any]] = []
        self.weights: dict[int, tuple[Any, Any]] = {}
        """For `Forward.run` to fill."""
        self._trace, self._kept = trace, kept if roots else None
        self._copies: dict[int, tuple[Any, Any]] = {}
        seen: dict[int, Any] = {}
        level = [part for root in roots for part in (root.modules() if isinstance(root, nn.Module) else [root])]
        for _ in range(_DEPTH):
            new = {id(thing): thing for thing in level if id(thing) not in seen}
            seen |= new
            level = [part for thing in new.values() for part in self._visit(thing)]

    def _note(self, holder: Any, identity: Any = None) -> list[Any]:
        key = id(holder if identity is None else identity)
        if key not in self._copies:
            self._copies[key] = holder, list(holder) if _is_list(holder) else dict(holder.items())
        copy = self._copies[key][1]
        return [] if len(copy) > _MOST_ITEMS else list(copy if _is_list(holder) else copy.values())

    def _visit(self, thing: Any) -> Sequence[Any]:
        """Notes what `thing` holds, and returns the objects that it refers to."""
        if isinstance(thing, dict) or _is_list(thing):
            return self._note(thing)
        if isinstance(thing, tuple):
            return thing[:_MOST_ITEMS]
        if isinstance(thing, types.MethodType):
            return thing.__self__, thing.__func__
        if isinstance(thing, functools.partial):
            return thing.func, *thing.args, *thing.keywords.values()
        if isinstance(thing, types.FunctionType):
            named = []
            if is_users(thing.__code__.co_filename):
                self._note(thing.__globals__)
                named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
            closed = [value for cell in thing.__closure__ or () for value in self._note(_Cell(cell), cell)]
            return *named, *closed, *(thing.__defaults__ or ())
        if isinstance(thing, torch.Tensor | types.ModuleType | type) or not type(thing).__dictoffset__:
            return ()
        if is_ours(type(thing)):
            return ()
        return *self._note(vars(thing)), getattr(type(thing), "forward", type(thing).__call__)

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        rereads = id(_PLACEHOLDER) in self._trace.closed_over
        # Storing a tensor back as it was, as `self.table = self.table.to(device)` does, must not make a new one.
        for tensor, tracer in self._trace.closed_over.values():
            if not tracer.memory.writes:
                self.weights.setdefault(id(tracer), (tracer, tensor))
        for holder, old in self._copies.values():
            for place, value in _undo(holder, old):
                rereads |= id(holder) in _placeholder_trees or any(leaf is _PLACEHOLDER for leaf in _leaves(value))
                self.stores.append((place, trees.map_leaves(self._by_reference, value)))
        if rereads and self._kept is not None:
            refusal = refuse("forward reads a tensor that another call, which is still running, is about to replace.")
            raise Retrace(self._kept.stop_hiding, _Placeholder, refusal)

    def _by_reference(self, leaf: Any) -> Any:
        return _WeightItself(self.weights[id(leaf)][1]) if id(leaf) in self.weights else leaf


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, Tracer | _Placeholder) for leaf in _leaves(value))


def _undo(holder: Any, old: Any) -> list[tuple[Place, Any]]:
    """Takes the tracers out of a container, which held `old` before. Other changes are the guards' concern."""
    if _is_list(holder):
        now = list(holder)
        same = next((i for i, (a, b) in enumerate(zip(now, old)) if a is not b), min(len(now), len(old)))
        if not _is_traced(now[same:]):
            return []
        holder.clear()
        holder.extend(old)
        return [(Place(holder, len(old) - same), now[same:])]
    stored = [(key, new) for key, new in holder.items() if new is not old.get(key, _MISSING) and _is_traced(new)]
    for key, _ in stored:
        if key in old:
            holder[key] = old[key]
        else:
            del holder[key]
    return [(Place(holder, key), new) for key, new in stored]


_placeholder_trees: dict[int, Any] = {}
"""By `id`, each container of placeholders that is in a module at the moment."""


class KeptTensors:
    """Stores the real tensors after a call, and hides them from the guards during the next one.

    Otherwise each call would find a new tensor in the module, and be traced again.
    """

    __slots__ = ("_hides", "_latest", "_placeholders")

    def __init__(self) -> None:
        self._hides = True
        self._latest: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        """The holder, the key and the `id` of each value that a call has stored."""
        self._placeholders: dict[Any, Any] = {}

    def replay(self, stores: Sequence[tuple[Place, Any]]) -> None:
        for place, value in stores:
            value = trees.map_leaves(lambda leaf: leaf.value if type(leaf) is _WeightItself else leaf, value)
            holder, keys = place.holder, [place.key]
            if _is_list(holder):
                for _ in range(place.key):
                    holder.pop()
                holder.extend(value)
                # A list that only grows is different in every call, whatever is hidden.
                keys = list(range(-len(value), 0)) if place.key else []
            else:
                holder[place.key] = value
            for key in keys if self._hides else ():
                self._latest[id(getattr(holder, "cell", holder)), key] = holder, key, id(holder[key])

    def hide(self) -> list[tuple[Any, Any, Any, Any]]:
        """Puts placeholders where earlier calls' tensors still are. `reveal` takes the result."""
        hidden = []
        for name, (holder, key, identity) in self._latest.items():
            value = _get(holder, key)
            if id(value) != identity or not all(x is None or torch.is_tensor(x) for x in trees.leaves(value)):
                continue
            blank = trees.map_leaves(lambda leaf: None if leaf is None else _PLACEHOLDER, value)
            flatten(blank, structure := list[Any](), [])
            holder[key] = blank = self._placeholders.setdefault((name, *structure), blank)
            _placeholder_trees.update((id(tree), tree) for tree in _containers(blank))
            hidden.append((holder, key, blank, value))
        return hidden

    def reveal(self, hidden: Sequence[tuple[Any, Any, Any, Any]]) -> None:
        for holder, key, blank, value in hidden:
            if _get(holder, key) is blank:
                holder[key] = value
            for tree in _containers(blank):
                _placeholder_trees.pop(id(tree), None)

    def stop_hiding(self) -> None:
        """For a `forward` that reads what it kept, which must therefore be traced in each call."""
        self._hides = False
        self._latest.clear()


def _get(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return holder.get(key, _MISSING)
    return _MISSING if _is_list(holder) and len(holder) < -key else holder[key]


def _containers(tree: Any) -> Iterator[Any]:
    if level := trees.branch(tree):
        yield tree
        for child in level.children:
            yield from _containers(child)
