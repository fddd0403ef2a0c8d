"""Runs the experts of transformers' mixtures with `sl.route` while a function is traced.

Each experts module looks up its `forward` in one registry, which this module patches. Outside a trace, and for an
implementation that is not one of transformers' plain PyTorch ones, the lookup is unchanged.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardlang.api.route import grouped_matmul, route
from shardlang.communication.routing import gated_sum
from shardlang.tracing.builder import active
from shardlang.tracing.lifting import lift

_FOLLOWS_AUTOCAST = {None: True, "eager": True, "batched_mm": True, "grouped_mm": False, "auto": False}
"""The implementations that are replaced, and whether each follows autocast or computes in the weights' dtype."""


def adapt_experts() -> None:
    registry = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)
    if registry is not None and "get_interface" not in vars(registry):
        registry.get_interface = functools.partial(_get_interface, registry.get_interface)


def _get_interface(original: Callable[..., Any], implementation: Any, default: Any) -> Any:
    if active.trace is None or implementation not in _FOLLOWS_AUTOCAST:
        return original(implementation, default)
    return functools.partial(_forward, _FOLLOWS_AUTOCAST[implementation])


def hidden_split(experts: nn.Module, name: str) -> str | None:
    """The placement that splits the hidden units of a weight of an experts module, if the weight has any."""
    if not hasattr(experts, "is_transposed"):
        return None
    blocks = ", blocks=2" * (name.startswith("gate_up") and getattr(experts, "is_concatenated", True))
    outputs = 2 if experts.is_transposed else 1
    dims = {"gate_up_proj": outputs, "up_proj": outputs, "down_proj": 3 - outputs}
    dims |= {"gate_up_proj_bias": 1, "up_proj_bias": 1}
    return f"S({dims[name]}{blocks})" if name in dims else None


def _forward(follows_autocast: bool, experts: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    # Models differ in what they call the choices and the gates.
    given = dict(enumerate(args))
    given |= {0 if "hidden" in n else 2 if "weight" in n or "score" in n else 1: value for n, value in kwargs.items()}
    x, choices, gates = given[0], given[1], given[2]
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = getattr(experts, name), experts.down_proj
    biases = [getattr(experts, f"{name}_bias"), experts.down_proj_bias] if experts.has_bias else []
    has_norm = getattr(experts, "has_post_expert_norm", False)
    assert active.trace is not None
    # Under tensor parallelism an expert's result is a pending sum, so add the bias after `route`, only once.
    late_bias = biases.pop() if biases and any(lift(active.trace, down).sharding.splits[1:]) else None
    function = functools.partial(_experts, experts, follows_autocast)
    if not has_norm:
        result = route(function, x, choices, up, down, *biases, gates=gates)
        return (result if late_bias is None else result + gated_sum(late_bias[choices], gates)).to(x.dtype)
    results = route(function, x, choices, up, down, *biases)
    results = results if late_bias is None else results + late_bias[choices]
    normed = experts._apply_post_expert_norm(results.flatten(0, 1), choices.flatten())
    return gated_sum(normed.view(results.shape), gates).to(x.dtype)


def _experts(experts: Any, follows_autocast: bool, rows: Any, counts: Any, up: Any, down: Any, *biases: Any) -> Any:
    def linear(x: Any, weight: Any, index: int) -> Any:
        matrices = weight if experts.is_transposed else weight.mT
        if follows_autocast or not torch.is_autocast_enabled(x.device.type):
            product = grouped_matmul(x if follows_autocast else x.to(weight.dtype), counts, matrices)
        else:
            with torch.autocast(x.device.type, enabled=False):
                product = grouped_matmul(x.to(weight.dtype), counts, matrices)
        return product + biases[index][owners].to(product.dtype) if index < len(biases) else product

    owners = torch.repeat_interleave(counts, output_size=len(rows)) if biases else None
    hidden = linear(rows, up, 0)
    return linear(experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden), down, 1)
