"""What a mesh needs in order to run a program. The base class plans only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from shardlang import compat
from shardlang.communication.bucket_buffer import BucketBuffer
from shardlang.errors import refuse
from shardlang.language.mesh_shape import MeshShape

Shards = Sequence[torch.Tensor]
"""One tensor for each rank in this process."""

_T = TypeVar("_T")


class Joint:
    """One rank's part in a call that the ranks along `axes` make together."""

    @property
    def axes(self) -> tuple[str, ...]:
        raise NotImplementedError

    def together(self, parts: Sequence[Any], given: Sequence[Sequence[Any]]) -> Shards:
        """Runs the parts of the members in this process, each on its arguments. Their results follow one another."""
        raise NotImplementedError

    def __call__(self, *args: Any) -> Shards:
        return self.together([self], [args])

    def count(self) -> int:
        """How many results this part has."""
        raise NotImplementedError


class Backend:
    kind = "abstract"
    lock_step = False
    """Whether a rank's code is a generator that yields `(step, *args)` where it would call `step(*args)`."""

    def __init__(self, shape: MeshShape, device: torch.device, ranks: Sequence[int] = (0,)) -> None:
        self.shape, self.device = shape, device
        self.ranks = tuple(ranks)
        """The ranks that live in this process."""
        self.coords = [shape.coords(rank) for rank in ranks]

    def step(self, function: Callable[..., Any], forward: BucketBuffer, backward: BucketBuffer | None) -> Any:
        """What a rank's code calls, or yields, to run one of the functions in `steps` with a route for each phase."""

    def runner(self, buckets: list[BucketBuffer]) -> Any:
        """The `Runner` of one phase of a step. It gets a buffer for each local rank that takes part."""

    def run(self, functions: Sequence[Callable[..., Any]], inputs: Sequence[Sequence[Any]]) -> list[Any]:
        """Calls each local rank's function on its inputs."""
        raise refuse("An abstract mesh only plans.", "Call fn.plan(...), or run on sl.Mesh.simulated(...).")

    def fan_out(self, whole: torch.Tensor) -> Shards:
        """A plain tensor as the shards of an `I` value."""
        return (whole,)

    def fan_in(self, shards: Shards, stored: Shards = ()) -> torch.Tensor:
        """The shards of an `I` value as one plain tensor, which is a copy if it would share memory with `stored`."""
        return shards[0].clone() if stored and compat.same_storage(shards[0], stored[0]) else shards[0]

    def share(self, local: Sequence[_T], purpose: str = "") -> list[_T]:
        """Every rank's Python object, in rank order, given those of the local ranks.

        Processes first check that they all share for one `purpose`, or without one from the same line of the user's.
        """
        return list(local)
