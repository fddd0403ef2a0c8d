"""Gives PEFT's adapters the types that follow from those of the layers that they adapt."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch import nn

from shardlang.errors import refuse
from shardlang.language.types import Type
from shardlang.modules.retrace import Retrace

# For each of LoRA's weights: its dimension that stands for the base layer's inputs, and the one for its outputs.
_LORA = {
    "lora_A": (1, None),
    "lora_B": (None, 0),
    "lora_embedding_A": (1, None),
    "lora_embedding_B": (None, 0),
    "lora_magnitude_vector": (None, 0),
}


def is_input_major(layer: nn.Module) -> bool:
    """Whether the layer's weight is [inputs, outputs], where a linear layer's is [outputs, inputs]."""
    return isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"


def _instances(module: nn.Module, home: str, name: str) -> Iterator[tuple[str, Any]]:
    """The submodules of one of PEFT's classes, each with the prefix of its weights' names."""
    if kind := getattr(sys.modules.get(home), name, None):
        yield from ((f"{path}.".lstrip("."), sub) for path, sub in module.named_modules() if isinstance(sub, kind))


def base_names(module: nn.Module) -> dict[str, str]:
    """For each parameter, the name that it or its original had before PEFT wrapped its layer."""
    names = {name: name for name, _ in module.named_parameters(remove_duplicate=False)}
    wrappers = [
        *_instances(module, "peft.tuners.tuners_utils", "BaseTunerLayer"),
        *_instances(module, "peft.utils.other", "AuxiliaryTrainingWrapper"),
    ]
    for prefix, wrapper in sorted(wrappers, key=lambda found: -len(found[0])):
        copies = [f"modules_to_save.{adapter}." for adapter in getattr(wrapper, "modules_to_save", ())]
        for inner in ("base_layer.", "original_module.", *copies):
            for name, now in names.items():
                if now.startswith(prefix + inner):
                    names[name] = prefix + now.removeprefix(prefix + inner)
    return names


def adapter_types(module: nn.Module, known: Mapping[str, Type]) -> dict[str, Type]:
    """Types for the weights of LoRA and DoRA. `B` is split as the base layer's outputs are, and `A` as its inputs."""
    types = {}
    for prefix, layer in _instances(module, "peft.tuners.lora", "LoraLayer"):
        wanted, base = known.get(f"{prefix}base_layer.weight"), layer.base_layer
        if not wanted or base.weight.ndim != 2:
            continue
        for name, _ in layer.named_parameters():
            inputs, outputs = _LORA.get(name.partition(".")[0], (None, None))
            dims = (inputs, outputs) if is_input_major(base) else (outputs, inputs)
            splits = [(axis, p, dims[p.dim]) for axis, p in wanted.entries if p.kind == "S"]
            if not name.startswith("base_layer."):
                types[prefix + name] = Type((axis, attrs.evolve(p, dim=d)) for axis, p, d in splits if d is not None)
    return types


def unmerge_disabled_adapters(module: nn.Module) -> None:
    """A layer whose adapter is merged and disabled unmerges it in `forward`, where weights cannot be written."""
    layers = (layer for _, layer in _instances(module, "peft.tuners.tuners_utils", "BaseTunerLayer"))
    if merged := [layer for layer in layers if layer.disable_adapters and layer.merged]:
        refusal = refuse("A merged adapter cannot be disabled here.", "Call unmerge_adapter() first.")
        raise Retrace(lambda: [layer.unmerge() for layer in merged], "unmerge", refusal)
