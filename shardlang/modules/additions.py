"""Watches the parameters and submodules that are added to a parallel module on real ranks.

They may be used where no trace sees them, as in `model.new_head(hidden)`. So ranks compare each new parameter before
its first optimiser step. And where each process has a batch of its own, it becomes a `Sharded`, so that its gradient is
summed over the processes wherever it is used.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_submodule
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardlang.api.local_tensors import note_replaced, replacement
from shardlang.communication.checksums import checksum
from shardlang.eager.pieces import as_weight, mark
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.modules.parallel import Part, part_of
from shardlang.modules.settings import Settings
from shardlang.modules.weights import place
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.builder import active

_not_compared = WeakIdKeyDictionary()
"""The name and the mesh of each added parameter that no optimiser has stepped yet."""
_compared: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
"""How many parameter groups each optimiser had when its parameters were compared."""


@functools.cache
def watch_additions() -> None:
    on_new_parameter(_add_parameter)
    on_new_submodule(_add_submodule)
    register_optimizer_step_pre_hook(_compare_between_ranks)


def _part_on_real_ranks(module: nn.Module) -> Part | None:
    part = part_of(module)
    return part if part and part.settings.mesh.backend.kind == "distributed" and active.trace is None else None


def _add_parameter(module: nn.Module, name: str, parameter: Any) -> Any:
    part = _part_on_real_ranks(module)
    return part and _adopted(parameter, f"{part.path}.{name}".lstrip("."), part.settings)


def _add_submodule(module: nn.Module, name: str, added: nn.Module | None) -> None:
    if added is None or not (part := _part_on_real_ranks(module)):
        return
    for path, submodule in added.named_modules(prefix=f"{part.path}.{name}".lstrip(".")):
        if part_of(submodule):
            continue
        for key, parameter in list(submodule.named_parameters(recurse=False, remove_duplicate=False)):
            if (adopted := _adopted(parameter, f"{path}.{key}", part.settings)) is not parameter:
                submodule.register_parameter(key, adopted)
        if part.settings.piece_axes:
            Part(submodule, part.settings, path, {}, None).install()


def _adopted(given: Any, name: str, settings: Settings) -> Any:
    """The parameter that the module is to hold in the place of the one that it was given."""
    parameter, mesh = given, settings.mesh
    if type(given) is nn.Parameter and not given.is_meta:
        if settings.piece_axes and (parameter := replacement(given)) is None:
            parameter = place(given, Layout.whole(mesh.backend.shape, given.ndim), mesh, as_parameter=True)
            vars(parameter).update(vars(given))
            note_replaced(given, parameter, name)
        if mesh.checks:
            _not_compared[parameter] = name, mesh
    elif (whole := as_weight(given)) is not given:
        parameter = nn.Parameter(whole, given.requires_grad)
    if settings.piece_axes:
        mark(parameter, settings.piece_axes)
    return parameter


def _compare_between_ranks(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _not_compared or _compared.get(optimizer) == len(optimizer.param_groups):
        return
    new = [p for group in optimizer.param_groups for p in group["params"] if p in _not_compared]
    by_mesh: dict[Any, dict[str, Any]] = {}
    for parameter in new:
        name, mesh = _not_compared[parameter]
        if not isinstance(parameter, Sharded) or parameter.spec.is_whole:
            local = parameter.local if isinstance(parameter, Sharded) else parameter
            by_mesh.setdefault(mesh, {})[name] = checksum(local.detach())
    for mesh, own in by_mesh.items():
        sums = mesh.backend.share([own])
        for rank, other in enumerate(sums):
            if odd := [name for name in sums[0] if other.get(name) != sums[0][name]]:
                what = f"{odd[0]} was added after sl.parallelize, and differs on ranks 0 and {rank}."
                raise refuse(what, "Seed all ranks alike before you add it, or call sl.broadcast_(model) afterwards.")
    for parameter in new:
        _not_compared.pop(parameter, None)
    _compared[optimizer] = len(optimizer.param_groups)
