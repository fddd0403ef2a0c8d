"""The reference: the undecorated function on whole tensors, once for each position along the `V` axes.

All positions share one autograd graph, so PyTorch differentiates through the named collectives by itself.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shardlang.api.interception import interception
from shardlang.api.shard_fn import ShardFn
from shardlang.communication.lockstep_threads import Turns
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.language.mesh_shape import Coords
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh, current_mesh, set_mesh
from shardlang.runtime.random import default_generator
from shardlang.runtime.sharded import Sharded
from shardlang.signatures.body import Body, is_tensor
from shardlang.testing.pieces import Pieces, place
from shardlang.testing.semantics import Piece, Varies, has_varying
from shardlang.tracing.builder import active
from shardlang.tracing.lifting import lift
from shardlang.tracing.patches.install import checkpoints_inlined


@contextlib.contextmanager
def _handled_by(handler: Callable[..., Any] | None) -> Iterator[None]:
    before, interception.handler = interception.handler, handler
    try:
        yield
    finally:
        interception.handler = before


@contextlib.contextmanager
def _one_device(handler: Callable[..., Any]) -> Iterator[None]:
    """A context with no current mesh, in which `handler` receives the calls that would need one."""
    mesh = current_mesh()
    set_mesh(None)
    try:
        with _handled_by(handler):
            yield
    finally:
        set_mesh(mesh)


def _dispatch(body_of: Callable[[Body, Any, Any], Any], others: Callable[..., Any]) -> Callable[..., Any]:
    def handler(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if function.__name__ == "__call__":
            return body_of(args[0]._body, args[1:], kwargs)
        return others(function, *args, **kwargs)

    return handler


class Reference:
    """The single-device run of one call. `values` maps the `id` of each `Sharded` argument to its pieces."""

    def __init__(self, body: Body, mesh: Mesh, args: Any, kwargs: Any, values: Mapping[int, Pieces]) -> None:
        self.body, self.mesh, self.args, self.kwargs, self.values = body, mesh, args, kwargs, values
        self.grid = mesh.backend.shape
        self.grad_enabled = torch.is_grad_enabled()
        kind = mesh.device.type
        self.autocast = functools.partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )

    @functools.cached_property
    def _layouts(self) -> list[Layout]:
        """The layout of each value that the function converts to `V`, reinterprets or passes to `typeof`, in order.

        Plain tensors do not record how they would be split, so the function is traced once more to find out.
        """
        seen: dict[Any, list[Layout]] = {}

        def note(leaf: Any, wanted: Any = None, path: str = "") -> Any:
            if is_tensor(leaf) and active.trace is not None and (not path or has_varying(wanted)):
                seen.setdefault(active.trace, []).append(lift(active.trace, leaf).sharding)
            return leaf

        def nested(body: Body, args: Any, kwargs: Any) -> Any:
            body.signature.bind(args, kwargs, note)
            return body.enter(active.trace, args, kwargs)  # type: ignore[arg-type]

        def others(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if function.__name__ in ("reinterpret", "typeof"):
                note(args[0] if args else kwargs["x"])
            with _handled_by(None):
                return function(*args, **kwargs)

        with self.mesh, _handled_by(_dispatch(nested, others)), torch.set_grad_enabled(self.grad_enabled):
            ShardFn(self.body).plan(*self.args, **self.kwargs)
        # A trace that reads values may have been given up half way, and begun again.
        return max(seen.values(), key=len)

    def run(self, varying: set[str], seed: int) -> Callable[[Coords], Any]:
        """Runs the function once for each piece, and returns a function from a rank's coordinates to its results.

        `varying` has the axes that are known to be `V`. If the run finds more, it starts again with those too.
        """
        layouts: list[Layout] | None = None
        generator = default_generator(self.mesh.device)
        start = generator.manual_seed(seed).get_state()
        while True:
            axes, turns = frozenset(varying), Turns(generator, start)
            ranks = [self.grid.rank(c) for c in self.grid.members(dict.fromkeys(self.grid.axes, 0), sorted(axes))]
            try:
                results = dict(zip(ranks, turns.run(functools.partial(self._piece, axes, turns, layouts), ranks)))
            except Varies as more:
                varying = varying | more.axes
            except _NeedsLayouts:
                layouts = self._layouts
            else:
                break
        if not self.body.options.whole_rng and not torch.equal(start, generator.get_state()):
            what = f"{self.body.signature.name}() draws random numbers, and each shard draws others than one device."
            raise refuse(what, 'Check it with rng="whole", or with its random ops switched off.')
        return lambda coords: results[self.grid.rank({axis: at * (axis in axes) for axis, at in coords.items()})]

    def _piece(self, varying: frozenset[str], turns: Turns, layouts: list[Layout] | None, rank: int) -> Any:
        piece, remaining = Piece(self.grid, varying, self.grid.coords(rank), turns), iter(layouts or ())

        def layout() -> Layout:
            if layouts is None:
                raise _NeedsLayouts
            return next(remaining)

        def outermost(leaf: Any, wanted: Type | None, path: str) -> Any:
            if not isinstance(leaf, Sharded):
                return leaf
            have = leaf.spec.layout
            return piece.as_piece(self.values[id(leaf)][place(have, piece.coords)], have, wanted or Type())

        def inner(leaf: Any, wanted: Any, path: str) -> Any:
            return piece.as_piece(leaf, layout(), wanted) if is_tensor(leaf) and has_varying(wanted) else leaf

        def enter(body: Body, args: Any, kwargs: Any, argument: Any = inner) -> Any:
            bound = body.signature.bind(args, kwargs, argument)
            return body.function(*bound.args, **bound.kwargs)

        def reinterpret(x: Any, type: str | Type, size: int | None = None) -> Any:
            return piece.reinterpret(x, layout(), Type.of(type), size)

        def others(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            own: dict[str, Any] = {"reinterpret": reinterpret, "typeof": lambda x: layout().type}
            result = (own.get(function.__name__) or getattr(piece, function.__name__))(*args, **kwargs)
            # On the mesh these calls give a new tensor in row-major order.
            return result.clone(memory_format=torch.contiguous_format) if is_tensor(result) else result

        with (
            _one_device(_dispatch(enter, others)),
            torch.set_grad_enabled(self.grad_enabled),
            self.autocast(),
            # Backward could not run a collective again, since the other pieces' threads are gone by then.
            checkpoints_inlined(),
        ):
            return enter(self.body, self.args, self.kwargs, outermost)


class _NeedsLayouts(Exception):
    """The function has met a call whose meaning depends on a layout."""
