"""Puts a module's parameters and buffers on a mesh, and says in which types `forward` uses them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardlang import compat
from shardlang.api.local_tensors import replacement
from shardlang.api.values import shard
from shardlang.checkpoint.state_dicts import copy_into
from shardlang.errors import refuse
from shardlang.language.layout import Layout, Shape, resolve
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.runtime.blank import is_blank, mark_blank
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec

Allocator = Callable[[Sequence[Shape], float], list[torch.Tensor]]
"""Makes a tensor of each shape, one for each local rank, and fills them with a number."""

_TOLERATED_PADDING = 1.05
"""`fsdp` takes an earlier dimension, which is cheaper to gather, if it pads by no more than this over the best."""


@attrs.frozen(eq=False)
class Attribute:
    """One name of a parameter or buffer: `getattr(owner, key)`, which the whole module calls `name`."""

    name: str
    owner: nn.Module
    key: str
    tensor: Any
    is_buffer: bool


def attributes(module: nn.Module) -> Iterator[Attribute]:
    """Each parameter and then each buffer, under every name that it has."""
    submodules = list(module.named_modules(remove_duplicate=False))
    for table in (compat.PARAMETERS, compat.BUFFERS):
        for path, owner in submodules:
            for key, tensor in vars(owner)[table].items():
                name = f"{path}.{key}" if path else key
                if nn.parameter.is_lazy(tensor):
                    raise refuse(f"{name} has no shape yet.", "Call the module once before you shard it.")
                if tensor is not None:
                    yield Attribute(name, owner, key, tensor, table == compat.BUFFERS)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each parameter and buffer, under every name that it has."""
    return {attribute.name: attribute.tensor for attribute in attributes(module)}


def tied(found: Iterable[Attribute]) -> list[list[Attribute]]:
    """The attributes in groups that share one tensor."""
    groups: dict[int, list[Attribute]] = {}
    for attribute in found:
        groups.setdefault(id(attribute.tensor), []).append(attribute)
    return list(groups.values())


def check_ties(found: Sequence[Attribute]) -> None:
    """Refuses a tied parameter that `parallelize` has replaced under only some of its names."""
    names = {id(attribute.tensor): attribute.name for attribute in found if not attribute.is_buffer}
    for attribute in found:
        if other := names.get(id(replacement(attribute.tensor))):
            what = f"{attribute.name} was tied to {other}, which sl.parallelize has sharded without it."
            raise refuse(what, "Give sl.parallelize a module that holds both, or tie them again.")


def saved_names(module: nn.Module) -> dict[int, list[str]]:
    """By `id`, the keys of each entry of the state dict. A state-dict hook may have renamed them."""
    names: dict[int, list[str]] = {}
    for name, entry in module.state_dict(keep_vars=True).items():
        names.setdefault(id(entry), []).append(name)
    return names


def one_type(names: Sequence[str], types: Mapping[str, Type]) -> Type | None:
    """The type that `types` gives to a weight under any of its names."""
    typed = [name for name in names if name in types]
    for name in typed[1:]:
        if types[name] != types[typed[0]]:
            what = f"{typed[0]} and {name} are tied, but their types are {types[typed[0]]} and {types[name]}."
            raise refuse(what, "Give them one type, or give a type to only one of them.")
    for axis, placement in types[typed[0]].entries if typed else ():
        if placement.kind in "PV":
            what = f"{names[0]} cannot be <{axis}: {placement}>, because a weight is one value that all ranks share."
            raise refuse(what, "Use S(d) to split it, or I to keep it whole.")
    return types[typed[0]] if typed else None


def splits_of(wanted: Type) -> Type:
    """The entries that say where a weight is stored: its splits and its stage."""
    return Type(entry for entry in wanted.entries if entry[1].kind in "SA")


def stored_layout(weight: Attribute, wanted: Type, fsdp: Sequence[str], mesh: Mesh, evenly: bool) -> Layout:
    """The splits of `wanted`, and for a parameter one more over the `fsdp` axes.

    That one is along dimension 0, unless `evenly` is set and another dimension needs clearly less padding.
    """
    if not isinstance(weight.tensor, Sharded) and compat.has_gradient_hooks(weight.tensor):
        advice = "Remove it, and register it again on the sharded module's parameter."
        raise refuse(f"{weight.name} has a gradient hook, which its shards would not have.", advice)
    shape, splits = tuple(weight.tensor.shape), splits_of(wanted)
    whole = Layout.whole(mesh.backend.shape, len(shape))
    axes = [] if weight.is_buffer or not shape else [axis for axis in fsdp if axis not in splits]

    def along(dim: int) -> Layout:
        stored = Type([*splits.entries, *((axis, Placement("S", dim)) for axis in axes)])
        return resolve(stored, whole, shape, weight.name)

    layouts = [along(dim) for dim in range(len(shape) if evenly and axes else 1)]
    sizes = [math.prod(layout.largest_shape(shape)) for layout in layouts]
    return next(layout for layout, size in zip(layouts, sizes) if size <= _TOLERATED_PADDING * min(sizes))


def uses_of(stored: Layout, wanted: Type, fsdp: Sequence[str], batch_axes: Mapping[str, str]) -> tuple[Type, ...]:
    """The types that take a parameter, one after another, from how it is stored to how `forward` sees it.

    `batch_axes` are those along which each rank has data of its own, each with its kind: `S` or `V`.
    """
    splits = splits_of(wanted)
    gathered = [axis for axis in stored.type_on(stored.axes("S")) if axis not in splits]
    # An axis that the mesh lacks is named all the same, so that the plan lists it as dropped.
    gathered += [axis for axis in fsdp if axis not in splits and not stored.mesh.find(axis)]
    cast = [axis for axis, placement in wanted.entries if placement.kind == "R"]
    # Casting before the gather means that replicas reduce a shard of the gradient, not all of it. Casting first
    # along V means that they reduce the weight's own gradient, whose shape is the same for ragged pieces.
    cast += [axis for axis, kind in batch_axes.items() if axis not in wanted and (gathered or kind == "V")]
    last = Type((axis, Placement("R")) for axis in gathered)
    first = Type((axis, Placement("R")) for axis in cast if axis not in last)
    # A parameter that was added to the module later is stored whole.
    missing = Type((a, p) for a, p in splits.entries if (axis := stored.mesh.find(a)) and axis not in stored.axes("SA"))
    return tuple(filter(None, (missing, first, last)))


def place(
    source: Any, layout: Layout, mesh: Mesh, as_parameter: bool = False, allocator: Allocator | None = None
) -> Sharded:
    """A new leaf with this process's share of `source`: a whole tensor, or a `Sharded` of any layout and mesh."""
    plans_only, has_data = mesh.backend.kind == "abstract", source.device.type != "meta" and not is_blank(source)
    with torch.inference_mode(False):
        if allocator and has_data and isinstance(source, DTensor):
            source = shard(source, layout.type, mesh)
        if allocator or isinstance(source, Sharded) or not (has_data or plans_only):
            value = _allocate(source, layout, mesh, allocator)
            if has_data and not plans_only:
                copy_into(value, source)
        else:
            value = shard(source, layout.type, mesh)
        placed: Any = nn.Parameter(value, source.requires_grad) if as_parameter else value
    if not (has_data or plans_only):
        mark_blank(placed)
    return placed


def _allocate(like: torch.Tensor, layout: Layout, mesh: Mesh, allocator: Allocator | None) -> Sharded:
    """Memory for this process's share, which an optimiser can hold before it is filled."""
    backend, shape, dtype = mesh.backend, tuple(like.shape), like.dtype
    device = torch.device("meta") if backend.kind == "abstract" else mesh.device
    # NaN gives away an element that is never filled.
    fill = math.nan if dtype.is_floating_point else 0
    shapes = [layout.local_shape(shape, coords) for coords in backend.coords]
    shards = allocator(shapes, fill) if allocator else [torch.full(s, fill, dtype=dtype, device=device) for s in shapes]
    shards = [local.requires_grad_(like.requires_grad) for local in shards]
    return Sharded(mesh, Spec.of(backend, layout, [shape] * len(shards), dtype, device), shards)


def computed_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Values for meta buffers that no checkpoint holds, such as rotary tables, from the module's own initialiser."""
    unsaved = [a for a in attributes(module) if a.is_buffer and a.key in vars(a.owner)[compat.UNSAVED_BUFFERS]]
    names = [a.name for a in unsaved if not isinstance(a.tensor, Sharded) and a.tensor.is_meta]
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
