"""`register_rule`, which says how a user's own kernel splits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.errors import refuse
from shardlang.rules.registered import REGISTERED, Pattern
from shardlang.rules.table import RULES
from shardlang.tracing.inference import sharding_propagation


def register_rule(op: Any, pattern: str, whole: str | Sequence[str] = "") -> None:
    """Lets a `torch.library` custom op or an `autograd.Function` run on shards, where it would be gathered.

    The rule is taken on trust, for the backward too, so test it with `sl.testing.check`.

    Args:
        op: The custom op, its entry in `torch.ops`, or the `autograd.Function` class.
        pattern: Names the dimensions of the tensor arguments and results, as in "... d, d -> ... d". The kernel
            must treat each index of a named dimension alike, and sum over one that a result lacks.
        whole: The names of the dimensions that the kernel needs whole. A dimension named `_` is whole too.
    """
    name, keys = _keys(op)
    rule = Pattern.parse(name, pattern, whole)
    RULES.update(dict.fromkeys(keys, rule))
    sharding_propagation.forget()
    REGISTERED.append(rule)


def _keys(op: Any) -> tuple[str, list[Any]]:
    """The op's name, and the keys under which the tracer looks it up."""
    function = getattr(op, "__self__", op)
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return function.__name__, [function]
    op = compat.overload_of(op)
    overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, compat.OpOverloadPacket) else [op]
    if not all(isinstance(overload, compat.OpOverload) for overload in overloads):
        raise refuse(
            f"register_rule takes a torch.library custom op or an autograd.Function class, but got {op!r}.",
            "A plain Python function needs no rule: the ops that it calls are traced.",
        )
    if overloads[0].namespace == "aten":
        raise refuse(f"{op} is one of PyTorch's own ops, whose rules cannot be replaced.", "Wrap it in a custom op.")
    return compat.op_name(overloads[0]), overloads
