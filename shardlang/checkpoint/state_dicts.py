"""A sharded module's state dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardlang.errors import ShardTypeError, nearest_names, refuse
from shardlang.runtime.blank import require_filled
from shardlang.runtime.boxes import boxes
from shardlang.runtime.cross_mesh import check_movable, moved
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.weight import Weight


class Mismatch(NamedTuple):
    """The names that a load did not find, and those that it found and did not use."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def tied_names(state_dict: Mapping[str, Any]) -> list[list[str]]:
    """The names of each tensor in a state dict. A tied weight is one object, and has several."""
    names: dict[int, list[str]] = {}
    for name, tensor in state_dict.items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def find(weights: Sequence[Weight], name: str) -> Weight:
    for weight in weights:
        if name in weight.names:
            return weight
    raise refuse(f"The module has no parameter {name!r}.", nearest_names(name, (n for w in weights for n in w.names)))


def require_loaded(weights: Sequence[Weight]) -> None:
    if blank := [weight for weight in weights if weight.is_blank]:
        advice = "Use load_safetensors, load_checkpoint or load_state_dict first."
        if not any(weight.saved_as for weight in blank):
            advice = "No checkpoint holds a buffer that is not persistent. Make it off the meta device, or pass it to "
            advice += "load_state_dict(..., strict=False)."
        names = listed([weight.names[0] for weight in blank])
        raise refuse(f"Nothing has been loaded into {names}, which came from the meta device.", advice)


def views(weights: Sequence[Weight]) -> dict[str, torch.Tensor]:
    """Each saved weight without its gradient, sharing its memory. A tied one is one object under all its names."""
    return {name: view for weight in weights for view in [weight.value.detach()] for name in weight.saved_as}


def whole(weights: Sequence[Weight], device: str | torch.device) -> dict[str, torch.Tensor]:
    saved = [weight for weight in weights if weight.saved_as]
    require_loaded(saved)
    found: dict[str, torch.Tensor] = {}
    for weight in saved:
        tensor = weight.value.detach().full().to(device, copy=True, memory_format=torch.contiguous_format)
        found |= dict.fromkeys(weight.saved_as, tensor)
    return found


def check_fits(name: str, target: Sharded, source: Any) -> None:
    if not isinstance(source, torch.Tensor):
        raise refuse(f"The state dict's {name} is a {type(source).__name__}, not a tensor.")
    if source.shape != target.shape:
        raise refuse(f"{name} has shape {list(target.shape)}, but the state dict's has {list(source.shape)}.")
    if source.device.type == "meta" and target.device.type != "meta":
        raise refuse(f"The state dict's {name} is on the meta device, and holds no data.")
    require_filled(source, f"the state dict's {name}")


def _can_move(source: Sharded, target: Sharded) -> bool:
    try:
        check_movable(source, target.mesh, target.spec.layout, "A weight")
    except ShardTypeError:
        return False
    return source.device == target.device


@torch.no_grad()
def copy_into(target: Sharded, source: Any) -> None:
    """Fills the shards from a whole tensor, or from a sharded one, which at worst is gathered for a moment."""
    if isinstance(source, Sharded) and _can_move(source, target):
        source, layout = source.detach(), target.spec.layout
        source = source.in_layout(layout) if source.mesh == target.mesh else moved(source, target.mesh, layout)
        for ours, theirs in zip(target.shards, source.shards):
            ours.copy_(theirs)
        return
    if isinstance(source, Sharded | DTensor):
        source = source.full() if isinstance(source, Sharded) else source.full_tensor()
    for box in boxes(target):
        box.view.copy_(source[box.index])


def load(weights: Sequence[Weight], state_dict: Mapping[str, Any], strict: bool) -> Mismatch:
    """Any one name of a tied weight is enough. Nothing is written unless everything fits."""
    if not isinstance(state_dict, Mapping):
        advice = "For files use load_safetensors or load_checkpoint."
        raise refuse(f"load_state_dict takes a dict, but got a {type(state_dict).__name__}.", advice)
    known = [name for weight in weights for name in weight.names]
    # As in PyTorch, the last name of a tied weight wins.
    given = {weight: name for weight in weights for name in weight.names if name in state_dict}
    missing = [weight.saved_as[0] for weight in weights if weight.saved_as and weight not in given]
    unexpected = sorted(map(str, state_dict.keys() - set(known)))
    if strict and missing:
        raise refuse(
            f"The state dict lacks {listed(missing)}.", nearest_names(missing[0], unexpected) if unexpected else ""
        )
    if strict and unexpected:
        raise refuse(f"The module has no {listed(unexpected)}.", "Pass strict=False to leave those out.")
    for weight, name in given.items():
        check_fits(name, weight.value, state_dict[name])
    for weight, name in given.items():
        copy_into(weight.value, state_dict[name])
    return Mismatch(missing, unexpected)
