"""The signal by which a module's trace asks for a change that only real tensors can take, and for another trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from shardlang.errors import ShardTypeError


class Retrace(BaseException):
    """Ends a trace. The caller runs `prepare` outside it, and traces again.

    It is no `Exception`, so that nothing on the way catches it.

    Args:
        cause: A second signal with an equal cause in one call raises `refusal`, since `prepare` has not helped.
        refusal: Also raised where nothing may be changed: within another `shard_fn`, or under `shard_module`.
    """

    def __init__(self, prepare: Callable[[], Any], cause: Hashable, refusal: ShardTypeError) -> None:
        self.prepare, self.cause, self.refusal = prepare, cause, refusal
