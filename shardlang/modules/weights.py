"""Puts a module's parameters and buffers on a mesh."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardlang import compat
from shardlang.api.values import shard
from shardlang.errors import refuse
from shardlang.language.layout import Layout, resolve
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec
from shardlang.runtime.weight import Weight


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each parameter and buffer, under every name that it has."""
    tensors = dict[str, torch.Tensor](module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise refuse(f"{name} has no shape yet.", "Call the module once before you shard it.")
    return tensors


def place_weights(
    module: nn.Module,
    tensors: Mapping[str, torch.Tensor],
    types: Mapping[str, Type],
    fsdp: Sequence[str],
    batch_axes: Mapping[str, str],
    mesh: Mesh,
) -> list[Weight]:
    """`batch_axes` are those along which each rank has data of its own, each with its kind: `S` or `V`."""
    tied: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if compat.has_gradient_hooks(tensor):
            advice = "Remove it. An elementwise hook can go on the sharded module's parameters()."
            raise refuse(f"{name} has a gradient hook, which its shards would not have.", advice)
        tied.setdefault(id(tensor), []).append(name)
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    saved = module.state_dict(keep_vars=True)
    if odd := [name for name in saved if name not in tensors]:
        advice = "Keep state in parameters and buffers, under their own names."
        raise refuse(f"The module's state dict has {odd[0]!r}, which is no parameter or buffer.", advice)
    computed = _computed_buffers(module, [name for name in buffers if tensors[name].is_meta and name not in saved])
    weights = []
    for names in tied.values():
        tensor, is_buffer = computed.get(names[0], tensors[names[0]]), names[0] in buffers
        extra = () if is_buffer or not tensor.ndim else fsdp
        stored, uses = _stored_and_used(_one_type(names, types), extra, {} if is_buffer else batch_axes, names[0])
        layout = resolve(stored, Layout.whole(mesh.backend.shape, tensor.ndim), tensor.shape, names[0])
        blank = tensor.is_meta and mesh.backend.kind != "abstract"
        value = allocate(tensor, layout, mesh) if blank else shard(tensor, stored, mesh)
        weights.append(Weight(tuple(names), value, uses, is_buffer, tuple(n for n in names if n in saved), blank))
    return weights


def allocate(like: torch.Tensor, layout: Layout, mesh: Mesh) -> Sharded:
    """Uninitialised memory for this process's share. An optimiser can hold it before it is filled."""
    backend = mesh.backend
    options: dict[str, Any] = {"dtype": like.dtype, "device": mesh.device, "requires_grad": like.requires_grad}
    shards = [torch.empty(layout.local_shape(like.shape, coords), **options) for coords in backend.coords]
    return Sharded(mesh, Spec.of(backend, layout, [tuple(like.shape)] * len(shards), like.dtype, mesh.device), shards)


def _one_type(names: Sequence[str], types: Mapping[str, Type]) -> Type:
    typed = [name for name in names if name in types]
    for name in typed[1:]:
        if types[name] != types[typed[0]]:
            what = f"{typed[0]} and {name} are tied, but their types are {types[typed[0]]} and {types[name]}."
            raise refuse(what, "Give them one type, or give a type to only one of them.")
    return types[typed[0]] if typed else Type()


def _stored_and_used(
    wanted: Type, fsdp: Iterable[str], batch_axes: Mapping[str, str], name: str
) -> tuple[Type, tuple[Type, ...]]:
    for axis, placement in wanted.entries:
        if placement.kind in "PV":
            what = f"{name} cannot be <{axis}: {placement}>, because a weight is one value that all ranks share."
            raise refuse(what, "Use S(d) to split it, or I to keep it whole.")
    splits = [(axis, placement) for axis, placement in wanted.entries if placement.kind == "S"]
    taken = Type(splits)
    gathered = [axis for axis in fsdp if axis not in taken]
    cast = [axis for axis, placement in wanted.entries if placement.kind == "R"]
    # Casting before the gather means that replicas reduce a shard of the gradient, not all of it. Casting first
    # along V means that they reduce the weight's own gradient, whose shape is the same for ragged pieces.
    cast += [axis for axis, kind in batch_axes.items() if axis not in wanted and (gathered or kind == "V")]
    last = Type((axis, Placement("R")) for axis in gathered)
    first = Type((axis, Placement("R")) for axis in cast if axis not in last)
    return Type([*splits, *((axis, Placement("S", 0)) for axis in gathered)]), tuple(filter(None, (first, last)))


def _computed_buffers(module: nn.Module, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Values for meta buffers that no checkpoint holds, such as rotary tables, from the module's own initialiser."""
    found: dict[str, torch.Tensor] = {}
    for path in {name.rpartition(".")[0] for name in names}:
        owner, parts = copy.copy(module.get_submodule(path)), path.split(".")
        blank = {name: torch.empty_like(b, device="cpu") for name, b in owner.named_buffers(recurse=False)}
        vars(owner)[compat.BUFFERS] = dict(blank)
        lineage = [module.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]
        # Hugging Face models initialise their parts in `_init_weights`, and PyTorch's in `reset_parameters`.
        initialise = next(filter(None, (getattr(m, "_init_weights", None) for m in lineage)), None)
        if any(not parameter.is_meta for parameter in owner.parameters()):
            continue
        with torch.no_grad(), torch.device("cpu"):
            if initialise is not None:
                initialise(owner)
            elif reset := getattr(owner, "reset_parameters", None):
                reset()
        for name, buffer in owner.named_buffers(recurse=False):
            full_name = f"{path}.{name}".lstrip(".")
            if full_name in names and not buffer.is_meta and (buffer is not blank[name] or compat.version(buffer)):
                found[full_name] = buffer
    return found
