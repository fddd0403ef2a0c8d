"""The autograd functions around collectives, which both backends share. Each takes a route for either phase."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlang import compat
from shardlang.runtime.exchange import check_first_order
from shardlang.runtime.packing import Packing, Tensors

Wait = Callable[[], Tensors]


class Route:
    """Runs one phase of a step, on the tensors of one local rank after another's. The base class is for local steps."""

    def __init__(self, packings: list[Packing]) -> None:
        self.packings, self.communicates = packings, packings[0].first.communicates

    def __call__(self, tensors: Tensors) -> Tensors:
        return [out for packing, own in self.by_rank(tensors) for out in packing.local(own)]

    def start(self, tensors: Tensors) -> Wait:
        """Starts the collective, and gives the function that waits for it."""
        results = self(tensors)
        return lambda: results

    def by_rank(self, tensors: Tensors) -> list[tuple[Packing, Tensors]]:
        count = len(tensors) // len(self.packings)
        return [(packing, tensors[i * count : (i + 1) * count]) for i, packing in enumerate(self.packings)]


class _Nothing(Route):
    def __call__(self, tensors: Tensors) -> Tensors:
        return tensors


def local_route(packings: list[Packing]) -> Route:
    return (_Nothing if packings[0].first.action == "none" else Route)(packings)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Route, backward: Route, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.route = backward
        # Autograd forbids a write into a view that is made here.
        return tuple([x.detach() if compat.is_view(x) and forward.communicates else x for x in forward(tensors)])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        check_first_order()
        return None, None, *ctx.route(gradients)


class Flight:
    """A step between its start and its finish, in either phase."""

    def __init__(self, forward: Route, backward: Route | None) -> None:
        self.forward, self.backward = forward, backward
        self.waits: list[Wait] = []


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.flight = flight
        flight.waits.append(flight.forward.start(tensors))
        # Autograd has a thread for each device, and both halves must run on the one that runs the rest.
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        return None, *ctx.flight.waits.pop()()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.flight = flight
        ctx.nothing = token.detach()
        # An output that is an input of `_Start` must not have its history rewritten.
        return tuple([x.detach() for x in flight.waits.pop()()])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        check_first_order()
        ctx.flight.waits.append(ctx.flight.backward.start(gradients))
        return None, ctx.nothing


whole = compat.apply_directly(_Whole)
_start, _finish = compat.apply_directly(_Start), compat.apply_directly(_Finish)


def forward_only(forward: Route, backward: None, *tensors: torch.Tensor) -> Tensors:
    return forward(tensors)


def start(forward: Route, backward: Route | None, *tensors: torch.Tensor) -> tuple[Any]:
    flight = Flight(forward, backward)
    return ((flight, _start(flight, *tensors)),)


def finish(forward: Route, backward: Route | None, *handles: Any) -> Tensors:
    """The ranks of a simulated group all hold one handle."""
    return _finish(*handles[0])
