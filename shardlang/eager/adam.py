"""A short way for PyTorch's own Adam and AdamW, which are elementwise: their step runs on the local tensors.

Any optimiser is right without this. But a step makes a dozen ops for each parameter, and on small shards dispatching
them would take longer than running them.
"""

from __future__ import annotations

from typing import Any

import torch

from shardlang import compat
from shardlang.runtime.sharded import Sharded


def _local_state(x: Sharded, state: dict[str, Any]) -> dict[str, Any] | None:
    """A parameter's state as local tensors. None unless the first step has made it, and it lies like the parameter."""
    spec, local = x.spec, {}
    if not state or x.view_of is not None or not spec.is_one_shard or spec.dual is not spec:
        return None
    for name, entry in state.items():
        if type(entry) is Sharded and entry.spec is spec and entry.view_of is None:
            local[name] = entry.shards[0]
        elif name == "step" and type(entry) is torch.Tensor:
            local[name] = entry
        else:
            return None
    return local


def step_on_local_tensors(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A hook before each step. It hands `step` a twin of the optimiser that holds the same memory as plain tensors."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or torch.compiler.is_compiling():
        return None
    # A closure or another hook could still change which parameters have gradients.
    if any(arg is not None for arg in (*args[1:], *kwargs.values())) or compat.has_step_pre_hooks(optimizer):
        return None
    groups, states, stepped = [], {}, []
    for group in optimizer.param_groups:
        if group["differentiable"] or any(type(setting) is Sharded for setting in (*group.values(), *group["betas"])):
            return None
        groups.append({**group, "params": (tensors := [])})
        for x in group["params"]:
            local = x.shards[0] if type(x) is Sharded else x
            if local.grad is None and (local is x or x.spec.is_one_shard):
                continue
            state = optimizer.state.get(x)
            if local is not x:
                state = _local_state(x, state)
                stepped.append(x)
            if not state:
                return None
            tensors.append(local)
            states[local] = state
    if not stepped:
        return None
    for x in stepped:
        x.write_count[0] += 1
    compat.count_write(stepped)
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=states)
    return (twin, *args[1:]), kwargs
