"""`remat=`: activation checkpoints around the submodules that its globs match."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.checkpoint import CheckpointPolicy

from shardlang import compat
from shardlang.errors import nearest_names, refuse
from shardlang.modules.patterns import called_submodules, matching, outermost
from shardlang.tracing.builder import Trace
from shardlang.tracing.checkpoints import Keeps, checkpoint_region, keeps_by, keeps_expensive

_EXAMPLE = 'It reads like remat={"model.layers.*": "full"}.'


def match_remat(module: nn.Module, remat: Any) -> dict[nn.Module, Any]:
    """The policy of each submodule that a pattern matches. The last match wins, and None means no checkpoint."""
    if remat is None:
        return {}
    if not isinstance(remat, Mapping):
        raise refuse(f"remat must be a dict from patterns to policies, but is {remat!r}.", _EXAMPLE)
    names, policies = called_submodules(module), dict[nn.Module, Any]()
    for pattern, policy in remat.items():
        if not isinstance(pattern, str):
            raise refuse(f"A pattern in remat is a name or a glob, but got a {type(pattern).__name__}.", _EXAMPLE)
        if not (found := matching(pattern, names)):
            what = f"The pattern {pattern!r} in remat matches no submodule of {type(module).__name__} that is called."
            raise refuse(what, nearest_names(pattern.strip(), filter(None, names)))
        policies |= dict.fromkeys(map(module.get_submodule, outermost(found)), _checked(pattern, policy))
    return policies


def _checked(pattern: str, policy: Any) -> Any:
    if isinstance(policy, str) and policy.strip().lower() in ("full", "selective"):
        return policy.strip().lower()
    if isinstance(policy, list | tuple | set | frozenset) and all(map(compat.is_kernel, policy)):
        return tuple(policy)
    is_function = callable(policy) and not isinstance(policy, compat.OpOverload | compat.OpOverloadPacket)
    if policy is None or is_function or isinstance(policy, CheckpointPolicy):
        return policy
    raise refuse(
        f"remat gives {pattern!r} the policy {policy!r}.",
        'A policy is "full", "selective", or what create_selective_checkpoint_contexts takes: a function, or a list '
        "of the ops to save, such as [torch.ops.aten.mm.default].",
    )


def _keeps(policy: Any) -> Keeps | None:
    if isinstance(policy, str):
        return keeps_expensive if policy == "selective" else None
    if isinstance(policy, tuple):
        return keeps_by(lambda context, op, *args, **kwargs: op in policy)
    return keeps_by(policy if callable(policy) else lambda *args, **kwargs: policy)


def checkpointed(trace: Trace, policy: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if policy is None else checkpoint_region(trace, _keeps(policy))


@contextlib.contextmanager
def checkpoints_hooked(trace: Trace, policies: Mapping[nn.Module, Any]) -> Iterator[None]:
    """Within this, each call of these modules is a checkpoint. Its other hooks run inside the checkpoint."""
    calls: list[Any] = []

    def enter(policy: Any, module: nn.Module, args: Any) -> None:
        calls.append(checkpointed(trace, policy))
        calls[-1].__enter__()

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        if calls:
            calls.pop().__exit__(None, None, None)

    with contextlib.ExitStack() as hooks:
        for module, policy in policies.items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, policy), prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
