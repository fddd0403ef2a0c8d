"""`parallelize`, which shards a module in place, and `plan`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import attrs
import torch
from torch import nn

from shardlang import compat
from shardlang.api.local_tensors import note_replaced, replaced_name
from shardlang.api.plan import Plan
from shardlang.errors import public, refuse
from shardlang.language.layout import Layout
from shardlang.language.types import Type
from shardlang.modules.additions import watch_additions
from shardlang.modules.buckets import BucketStorage, Member, buckets_of
from shardlang.modules.parallel import ON_PARALLELIZE, Part, derived_types, part_of, recorded_type, settings_of
from shardlang.modules.patterns import match_types
from shardlang.modules.remat import match_remat
from shardlang.modules.settings import Settings
from shardlang.modules.stages import Stage, place_on_stages
from shardlang.modules.torchtitan import leave_gradients_to_autograd
from shardlang.modules.weights import (
    Attribute,
    attributes,
    check_ties,
    computed_buffers,
    one_type,
    place,
    stored_layout,
    tied,
    uses_of,
)
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded

_Module = TypeVar("_Module", bound=nn.Module)


@public
def parallelize(
    module: _Module,
    types: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    fsdp: str | Sequence[str] | None = None,
    mesh: Mesh | None = None,
    pipeline: Any = None,
    **options: Any,
) -> _Module:
    """Shards a module's weights in place, makes its `forward` a `shard_fn`, and returns the module.

    Its parameters and buffers become `Sharded`, so make the optimiser afterwards. Results that are whole, or this
    process's own piece, are plain tensors, and the others are `Sharded`.

    Args:
        module: Equal in every process, or on the meta device. One that is parallel already moves to the new layout.
        types: Maps globs of parameter and buffer names to types, and globs of submodule names to
            "<in> -> <out>" for their first tensor in and out. The last match wins, and the rest stays whole.
        inputs: Maps the names of `forward`'s arguments to types.
        fsdp: The axis or axes over which parameters are also stored split, to be gathered where they are used.
        mesh: Defaults to the mesh in force.
        pipeline: The axis along which the layers are placed on stages, in balanced runs. `{"pp": 8}` makes that many
            stages, and `{"pp": ["model.layers.5", ...]}` names the first submodule of each later one.
        options: Those of `shard_fn`, such as `grad_reduce_dtype` and `rng`, and two more. `param_dtype` is the dtype in
            which parameters are gathered and used. `remat` maps globs of submodule names to "full", "selective" or a
            policy of `torch.utils.checkpoint`, and checkpoints each of those submodules.
    """
    settings = attrs.evolve(Settings.of("parallelize", module, types, inputs, fsdp, mesh, options), pipeline=pipeline)
    check_ties(list(attributes(module)))
    placed, boundaries = match_types(module, [a.name for a in attributes(module)], settings.types)
    # A submodule that was parallelised by itself keeps what this call leaves unsaid.
    inner = {} if part_of(module) else {sub: part for sub in module.modules() if (part := part_of(sub))}
    earlier = {a.name: wanted for a in attributes(module) if a.owner in inner and (wanted := recorded_type(a))}
    remat = {sub: part.remat for sub, part in inner.items()} | match_remat(module, options.get("remat"))
    placed = derived_types(module, earlier | placed) | earlier | placed
    stored_at, stages = place_on_stages(module, pipeline, settings.mesh)
    stages = {sub: part.stage for sub, part in inner.items() if part.stage} | stages
    own_types: dict[nn.Module, dict[str, Type]] = {submodule: {} for submodule in module.modules()}
    members: list[Member] = []

    def layout_of(group: list[Attribute]) -> Layout:
        first, wanted = group[0], one_type([a.name for a in group], placed) or Type()
        if stage := stored_at.get(first.name):
            wanted = _at_stage(first.name, wanted, stage, settings)
        for attribute in group:
            own_types[attribute.owner][attribute.key] = wanted
        axes = settings.fsdp or (inner[first.owner].settings.fsdp if first.owner in inner else ())
        layout = stored_layout(first, wanted, axes, settings.mesh, evenly=True)
        if not first.is_buffer:
            members.append(Member.of(first.name, first.tensor, layout, uses_of(layout, wanted, axes, {})))
        return layout

    # Everything is checked before the first weight is replaced. Each is then freed before the next one is copied.
    todo = [(group, layout_of(group)) for group in tied(attributes(module))][::-1]
    computed = computed_buffers(module)
    # A parameter that stays may have aliases, such as a state dict's, so it cannot be moved.
    staying = {group[0].name for group, layout in todo if _stays(group[0].tensor, layout, settings.mesh)}
    buckets = buckets_of(members, options.get("bucket_mb"))
    storage = BucketStorage([b for b in buckets if staying.isdisjoint(member.name for member in b)], settings.mesh)
    while todo:
        _replace(*todo.pop(), computed, settings.mesh, storage)
    watch_additions()
    leave_gradients_to_autograd(module)
    by_submodule = {module.get_submodule(path): boundary for path, boundary in boundaries.items()}
    for path, submodule in module.named_modules():
        boundary = by_submodule.get(submodule, inner[submodule].boundary if submodule in inner else None)
        if own_types[submodule] and not part_of(submodule):
            submodule.register_load_state_dict_pre_hook(_shard_before_assigning)
        Part(
            submodule, settings, path, own_types[submodule], boundary, remat.get(submodule), stages.get(submodule)
        ).install()
        for adapt in ON_PARALLELIZE:
            adapt(submodule)
    return module


def _at_stage(name: str, wanted: Type, stage: Stage, settings: Settings) -> Type:
    """A stage that `types` gives to a weight stands."""
    axis, given = stage.axis.casefold(), wanted.get(stage.axis)
    if axis in settings.fsdp or axis in settings.batch_axes or (given and given.kind == "S"):
        user = "fsdp" if axis in settings.fsdp else "inputs" if axis in settings.batch_axes else f"the type of {name}"
        raise refuse(f"Both pipeline and {user} split along {stage.axis!r}.", "Give the pipeline an axis of its own.")
    return wanted if given else Type([*wanted.entries, *stage.type.entries])


def _stays(tensor: torch.Tensor, layout: Layout, mesh: Mesh) -> bool:
    return isinstance(tensor, Sharded) and tensor.mesh is mesh and tensor.spec.layout == layout


def _replace(
    group: list[Attribute], layout: Layout, computed: Mapping[str, torch.Tensor], mesh: Mesh, storage: BucketStorage
) -> None:
    first, old = group[0], group[0].tensor
    if _stays(old, layout, mesh):
        return
    new: Any = place(computed.get(first.name, old), layout, mesh, not first.is_buffer, storage.allocator(first.name))
    if not first.is_buffer:
        if not isinstance(old, Sharded) and not replaced_name(old):
            # Libraries mark parameters, such as those that take no weight decay.
            vars(new).update(vars(old))
        if old.grad is not None and new.device.type != "meta":
            new.grad, old.grad = place(old.grad, layout, mesh), None
    note_replaced(old, new, first.name)
    for attribute in group:
        setattr(attribute.owner, attribute.key, new)


def _shard_before_assigning(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """`load_state_dict(assign=True)` would put whole tensors in the place of the shards."""
    if not metadata.get("assign_to_params_buffers"):
        return
    for key, old in (vars(module)[compat.PARAMETERS] | vars(module)[compat.BUFFERS]).items():
        new = state.get(prefix + key)
        if isinstance(old, Sharded) and isinstance(new, torch.Tensor) and new.shape == old.shape:
            state[prefix + key] = place(new.detach(), old.spec.layout, old.mesh)


@public
def plan(target: Any, /, *args: Any, **kwargs: Any) -> Plan:
    """The `Plan` of `target(*args, **kwargs)`, without running or communicating anything.

    `target` is a parallel module or one of its submodules, a `shard_fn`, or a `ShardedModule`.
    """
    if not isinstance(target, nn.Module):
        if not callable(getattr(target, "plan", None)):
            advice = "Pass a module to sl.parallelize, or a function to sl.shard_fn."
            raise refuse(f"sl.plan takes a parallel module or a shard_fn, but got a {type(target).__name__}.", advice)
        return target.plan(*args, **kwargs)
    if part := part_of(target):
        return part.traced(part.untraced_forward()).plan(args, kwargs)
    # A wrapper, such as PEFT's, around a parallel module.
    return Part(target, settings_of(target), "", {}, None).traced(target.forward).plan(args, kwargs)
