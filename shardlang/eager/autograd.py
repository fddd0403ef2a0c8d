"""`torch.autograd.backward` and `torch.autograd.grad` on `Sharded` values. Both run on the shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardlang.api.parameters import shards_of
from shardlang.errors import refuse
from shardlang.runtime.sharded import Sharded


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


def _shards(tensors: Any) -> list[torch.Tensor]:
    return [shard for x in _listed(tensors) for shard in shards_of(x)]


def _seeds(outputs: Any, gradients: Any, create_graph: bool) -> list[torch.Tensor | None]:
    outputs = _listed(outputs)
    seeds: list[Any] = []
    for x, gradient in zip(outputs, [None] * len(outputs) if gradients is None else _listed(gradients), strict=True):
        if create_graph and isinstance(x, Sharded) and gradient is not None and gradient.requires_grad:
            raise refuse("Backward from a Sharded cannot be differentiated by the gradient that it starts from.")
        if isinstance(x, Sharded):
            seeds += x.seeds(gradient)
        else:
            seeds.append(gradient.full() if isinstance(gradient, Sharded) else gradient)
    return seeds


def backward(
    tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
) -> None:
    seeds, leaves = _seeds(tensors, grad_tensors, create_graph), None if inputs is None else _shards(inputs)
    torch.autograd.backward(_shards(tensors), seeds, retain_graph, create_graph, inputs=leaves)


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[torch.Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise refuse("is_grads_batched cannot take a Sharded.", "Call torch.autograd.grad once for each row.")
    seeds = _seeds(outputs, grad_outputs, options.get("create_graph", False))
    found = iter(torch.autograd.grad(_shards(outputs), _shards(inputs), seeds, **options))

    def gradient_of(x: Any) -> Any:
        if not isinstance(x, Sharded):
            return next(found)
        gradients: Any = [next(found) for _ in x.shards]
        if all(gradient is None for gradient in gradients):
            return None
        if x.gradient_hooks is not None:
            gradients = x.gradient_hooks.run(gradients)
        return x.cotangent([torch.zeros_like(s) if g is None else g for s, g in zip(x.shards, gradients)])

    return tuple(map(gradient_of, _listed(inputs)))
