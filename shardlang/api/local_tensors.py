"""Hands shards to `torch.optim`, and stops an optimiser that would step them wrongly."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardlang.api.parameters import owner, register_shards, values_in
from shardlang.errors import Source, public, refuse
from shardlang.runtime.sharded import Sharded

_checked: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
"""How many parameter groups each optimiser had when it was found to be sound."""
_originals: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
"""By `id`, the parameters that a sharded module has copied."""
_replacements: weakref.WeakValueDictionary[int, Sharded] = weakref.WeakValueDictionary()
_REPLACED = "_replaced_by_parallelize"
"""The attribute that holds the name of a tensor which `parallelize` has taken out of its module."""


def is_split(x: Sharded) -> bool:
    return bool(x.spec.layout.mesh.real(x.spec.layout.axes("SA")))


def parameters_in(tree: Any, caller: str) -> list[Any]:
    """Each value of a tree once, provided that it and its gradient are no pending sums."""
    found = values_in(tree, caller)
    for leaf in found:
        if isinstance(leaf, Sharded) and (axes := leaf.spec.layout.axes("RP")):
            layout = leaf.spec.layout
            raise refuse(
                f"sl.{caller} cannot take a value that is {layout.type_on(axes)}.",
                "Each rank holds only one term of it or of its gradient, so it would be stepped wrongly.\n"
                f"Store it as {layout.with_kind(axes, 'I').type_on(axes)}, and say R in the signature that uses it.",
            )
    return found


@public
def local_tensors(tree: Any) -> list[torch.Tensor]:
    """This process's tensors of every value in a pytree or module, for an elementwise optimiser of `torch.optim`.

    Plain tensors and DTensors, which an optimiser takes as they are, stay as they are.
    """
    _watch_optimizers()
    tensors: list[torch.Tensor] = []
    for leaf in parameters_in(tree, "local_tensors"):
        if not isinstance(leaf, Sharded):
            tensors.append(leaf)
            continue
        # Simulated replicas from sl.from_local may share memory, which each of them would step again.
        seen = set()
        for shard in leaf.shards:
            if shard.data_ptr() in seen and shard.is_leaf:
                shard.data = shard.detach().clone()
            seen.add(shard.data_ptr())
        tensors += register_shards(leaf)
    return tensors


def note_originals(parameters: Iterable[torch.Tensor]) -> None:
    """Says that these have been copied to a mesh, so that an optimiser which is left with them warns."""
    _watch_optimizers()
    _originals.update((id(parameter), parameter) for parameter in parameters)


def note_replaced(tensor: torch.Tensor, new: Sharded, name: str) -> None:
    """Records that a `Sharded` has taken this tensor's place in its module, so that using it by mistake is refused."""
    _watch_optimizers()
    vars(tensor)[_REPLACED], _replacements[id(tensor)] = name, new


def replacement(tensor: torch.Tensor) -> Sharded | None:
    """The value that `parallelize` has put in a tensor's place, or None."""
    return _replacements.get(id(tensor)) if replaced_name(tensor) else None


def replaced_name(tensor: Any) -> str | None:
    """The name that a tensor had in its module before `parallelize` replaced it, or None."""
    return getattr(tensor, "__dict__", {}).get(_REPLACED)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or _checked.get(optimizer) == len(optimizer.param_groups):
        return
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    # A `Sharded` itself is right under any optimiser. Only bare shards need checking.
    values = list({id(x): x for tensor in tensors if (x := owner(tensor)) is not tensor}.values())
    _check_elementwise(optimizer, values)
    _check_every_shard(tensors, values)
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    if name := next((name for t in tensors if (name := replaced_name(t)) and t.grad is None and t.requires_grad), None):
        what = f"This optimiser holds the {name} that sl.parallelize has replaced, which gets no gradients."
        raise refuse(what, "Make the optimiser after sl.parallelize.")
    if not has_closure and any(id(t) in _originals for t in tensors) and all(t.grad is None for t in tensors):
        message = (
            "This optimiser holds the original module's parameters, which the sharded one gives no gradients. "
            "Make it from the sharded module's parameters()."
        )
        source = Source.here()
        warnings.warn_explicit(message, UserWarning, source.file, source.line)
    _checked[optimizer] = len(optimizer.param_groups)


def _check_elementwise(optimizer: torch.optim.Optimizer, values: Sequence[Sharded]) -> None:
    kinds = {kind.__name__ for kind in type(optimizer).__mro__} & {"Adafactor", "LBFGS", "Muon"}
    for x in values:
        # L-BFGS takes products over all its tensors, so it would also count simulated replicas.
        if kinds and (is_split(x) or ("LBFGS" in kinds and len(x.shards) > 1)):
            what = f"{type(optimizer).__name__} is not elementwise, so it cannot step the shards of {x.spec}."
            raise refuse(what, "Use one that is, such as AdamW or SGD, or write the update as a shard_fn.")


def _check_every_shard(tensors: Sequence[torch.Tensor], values: Sequence[Sharded]) -> None:
    held = set(map(id, tensors))
    # To step during backward, each tensor has an optimiser of its own.
    for x in values if len(held) > 1 else ():
        if any(shard.numel() and id(shard) not in held for shard in x.shards):
            raise refuse(
                f"This optimiser holds only some of the simulated ranks' tensors of {x.spec}.",
                "named_parameters() gives a name once for each rank, so keep them in a list, not in a dict.",
            )
