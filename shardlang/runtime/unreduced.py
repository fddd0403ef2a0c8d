"""What a weight's shard has as its `.grad` while the weight's gradient is a pending sum."""

from __future__ import annotations

from typing import Any

import torch

from shardlang import compat, trees
from shardlang.errors import ShardTypeError, refuse

_METADATA = ("__get__", "requires_grad_", "size", "dim", "numel", "is_floating_point", "is_complex", "element_size")


class Unreduced(torch.Tensor):
    """It has no numbers, and owns the pending sum. So setting a shard's `.grad` to None drops the sum too."""

    pending: Any
    """The `PendingSum`."""
    rank: int

    @staticmethod
    def of(shard: torch.Tensor, pending: Any, rank: int) -> Unreduced:
        blank = compat.make_wrapper(Unreduced, shard.shape, dtype=shard.dtype, device=shard.device)
        assert isinstance(blank, Unreduced)
        blank.pending, blank.rank = pending, rank
        return blank

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("zero_", "_foreach_zero_"):
            zeroed = [x.pending.zeroed(x.rank) if type(x) is cls else x.zero_() for x in trees.leaves(args[0])]  # type: ignore[attr-defined]
            return zeroed[0] if name == "zero_" else zeroed
        if name == "detach" or function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        if name not in _METADATA:
            raise sums_are_pending("A shard's gradient cannot be used")
        with compat.without_torch_function():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise sums_are_pending("A shard's gradient cannot be used")

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of a weight has no gradient, as a copy of an `nn.Parameter` has none."""

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a gradient that sl.no_sync() has left as a pending sum>"


def sums_are_pending(what: str) -> ShardTypeError:
    return refuse(
        f"{what} while sl.no_sync() has left it as a pending sum.",
        "Run the last microbatch's forward and backward outside the block, or use the Sharded weights themselves.",
    )
