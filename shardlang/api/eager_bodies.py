"""Runs the function of `sl.route` or `sl.local` on local tensors, and handles its calls of shardlang's functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.api.collectives import Axis, axis_names, row_counts, to_itself
from shardlang.api.interception import interception
from shardlang.communication.uneven import reordered
from shardlang.errors import ShardTypeError, refuse
from shardlang.language.mesh_shape import MeshShape
from shardlang.tracing.closures import Closure


@attrs.frozen(eq=False)
class EagerBody:
    """Calls the user's function, with local tensors in place of the `captured` tensors that it closes over."""

    name: str
    mesh: MeshShape
    closure: Closure
    captured: Sequence[torch.Tensor]

    def call(self, args: Sequence[Any], kwargs: Any, tensors: Sequence[torch.Tensor], peers: Any = None) -> Any:
        function = self.closure.with_tensors(dict(zip(map(id, self.captured), tensors)))
        handler = functools.partial(self._intercept, peers, compat.saved_tensors_hooks_in_force())
        before, interception.handler = interception.handler, handler
        try:
            return function(*args, **kwargs)
        finally:
            interception.handler = before

    def _intercept(self, peers: Any, hooks: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = function.__name__
        if name == "__call__":
            if args[0]._body.builtin or args[0]._body.plain_results:
                raise self.found_sharded()
            return args[0]._body.function(*args[1:], **kwargs)
        if compat.saved_tensors_hooks_in_force() != hooks:
            # The checkpoint would recompute this call in backward, when this handler is no longer installed.
            what = f"sl.{name} cannot be called under a checkpoint that starts inside the function of sl.{self.name}."
            raise refuse(what, f"Call it before that checkpoint, or put the checkpoint around sl.{self.name}.")
        if name == "axis_size":
            return self.mesh.size(*self._present(*args, **kwargs))
        if peers is not None and name == "axis_index":
            return torch.tensor(self.mesh.rank(peers.coords, self._varying(peers, *args, **kwargs)))
        if peers is not None and name == "all_to_all" and kwargs.get("counts") is not None:
            return self._all_to_all(peers, *args, **kwargs)
        others = ", sl.axis_index and sl.all_to_all with counts=" if peers else ""
        advice = f"Call it before or after sl.{self.name}. Inside there is only sl.axis_size{others}."
        raise refuse(f"sl.{name} cannot be called in the function of sl.{self.name}.", advice)

    def found_sharded(self) -> ShardTypeError:
        what = f"The function of sl.{self.name} uses a sharded value or a parallel module that it was not given."
        return refuse(what, "Pass the tensors as arguments, or name them in the function itself.")

    def _present(self, axis: Axis) -> list[str]:
        return [found for name in axis_names(axis) if (found := self.mesh.find(name))]

    def _varying(self, peers: Any, axis: Axis) -> list[str]:
        axes = self._present(axis)
        if strays := [axis for axis in self.mesh.real(axes) if axis not in peers.axes]:
            what = f"No argument of sl.local is <{strays[0]}: V>, so its ranks along {strays[0]!r} cannot differ."
            raise refuse(what, f'Give it each rank\'s chunk, with sl.reinterpret(..., "<{strays[0]}: V>").')
        return axes

    def _all_to_all(
        self, peers: Any, x: Any, axis: Axis, split_dim: Any = None, concat_dim: Any = None, **kw: Any
    ) -> Any:
        mesh, axes = self.mesh, self._varying(peers, axis)
        counts = row_counts(x, kw["counts"], mesh.size(*axes), split_dim, concat_dim)
        if not (group := mesh.real(axes)):
            return to_itself(x, counts)
        # The user's counts follow the order in which the axes are named, but a group's ranks are in mesh order.
        named = [mesh.rank(member, axes) for member in mesh.members(peers.coords, group)]
        if counts is not None:
            x, counts = reordered(x, counts, named)
        rows, received = peers.all_to_all(x, group, counts)
        rows, received = reordered(rows, received, sorted(range(len(named)), key=named.__getitem__))
        return rows, torch.tensor(received, device="cpu" if rows.is_meta else rows.device)
