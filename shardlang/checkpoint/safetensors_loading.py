"""Matches a module's weights to the tensors of safetensors files, and reads this process's share of each."""

from __future__ import annotations

import os
import pathlib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from shardlang.checkpoint.safetensors_files import StoredTensor, are_equal, model_config, read_box, stored_tensors
from shardlang.checkpoint.state_dicts import Mismatch, listed, tied_names
from shardlang.errors import Source, nearest_names, refuse
from shardlang.runtime.boxes import boxes

_FULL_PRECISION = ("F16", "BF16", "F32", "F64", "C64")
_SCALE = re.compile(r"scale|absmax|zero_?point|qzeros|quant|\bSCB\b", re.IGNORECASE)
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_map.json")


def load(
    weights: Mapping[str, Any],
    path: str | os.PathLike[str],
    prefix: str = "",
    strict: bool = True,
    rename: Callable[[str], str] | None = None,
) -> Mismatch:
    """Fills the tensors of a state dict in place. Nothing is written unless everything fits.

    A tied weight is one object under several names, of which the files need only one. `prefix` is the name of a base
    model within a model with a head, and the files may be of either.
    """
    place = pathlib.Path(path).expanduser()
    stored = _renamed(stored_tensors(place), rename or str)
    _refuse_adapter(place, stored)
    matches = {names[0]: _matches(names, weights, stored, prefix) for names in tied_names(weights)}
    found = {name: stored[keys[0]] for name, keys in matches.items() if keys}
    missing = [name for name in matches if name not in found]
    used = {key for keys in matches.values() for key in keys}
    unused = [key for key in stored if key not in used]
    refuse_quantised(place, weights, found, missing, [stored[key].key for key in unused])
    if strict and missing:
        advice = f"{nearest_names(missing[0], unused)}\nIf the files name them otherwise, pass rename=."
        raise refuse(f"{str(path)!r} lacks {listed(missing)}.", advice if unused else "")
    for name, source in found.items():
        if source.shape != list(weights[name].shape):
            raise refuse(f"{name} has shape {list(weights[name].shape)}, but the file's has {source.shape}.")
        if others := [stored[key].key for key in matches[name][1:] if not are_equal(source, stored[key])]:
            what = f"{source.key} and {others[0]} are one weight in the module, but differ in the files."
            raise refuse(what, "Build the module without tying them, as tie_word_embeddings=False does.")
    for name, source in found.items():
        for box in boxes(weights[name]):
            read_box(source, box)
    return Mismatch(missing, unused)


def _renamed(stored: Mapping[str, StoredTensor], rename: Callable[[str], str]) -> dict[str, StoredTensor]:
    renamed: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        if (name := rename(key)) in renamed:
            raise refuse(f"rename gives {name!r} for both {renamed[name].key} and {key}.")
        renamed[name] = tensor
    return renamed


def _matches(names: list[str], taken: Collection[str], stored: Collection[str], prefix: str) -> list[str]:
    """The stored keys that hold one weight. A key that is another weight's own name belongs to that one."""
    others = [key for name in names for key in (name.removeprefix(f"{prefix}."), f"{prefix}.{name}")] if prefix else []
    return [key for key in dict.fromkeys([*names, *(key for key in others if key not in taken)]) if key in stored]


def _refuse_adapter(place: pathlib.Path, stored: Mapping[str, StoredTensor]) -> None:
    files = {tensor.file.name for tensor in stored.values()}
    if (place / "adapter_config.json").is_file() and files - {"adapter_model.safetensors"}:
        what = f"{str(place)!r} holds an adapter beside the model, which from_pretrained would apply."
        raise refuse(what, "Merge the adapter first. For the model alone, name its model.safetensors or its index.")


def refuse_quantised(
    place: pathlib.Path,
    weights: Mapping[str, Any],
    found: Mapping[str, StoredTensor],
    missing: list[str],
    unused: list[str],
    source: Source | None = None,
) -> None:
    """Refuses files whose numbers are not the weights' values. `found` says which stored tensor each weight gets."""
    if cause := _quantisation(place, weights, found, missing, unused):
        advice = "Dequantise it first: load it with transformers, and save the weights in bfloat16."
        raise refuse(f"{str(place)!r} holds a quantised model, and the module is not one: {cause}.", advice, source)


def _quantisation(
    place: pathlib.Path,
    weights: Mapping[str, Any],
    found: Mapping[str, StoredTensor],
    missing: list[str],
    unused: list[str],
) -> str:
    """Why the stored numbers are not the weights' values, or "" if they are.

    Schemes differ in their names, so this goes by what they share: a narrow dtype, with tensors beside it that the
    module has no place for. A module that holds the same narrow weights and their scales loads as any other.
    """
    scales = [key for key in unused if _SCALE.search(key)]
    for name, source in found.items():
        weight, parent = weights[name], source.key.rpartition(".")[0]
        if own := [key for key in scales if key.startswith((f"{source.key}_", f"{source.key}."))]:
            return f"{source.key} comes with {own[0]}"
        if source.dtype in (*_FULL_PRECISION, "BOOL") or weight.dtype in (torch.bool, torch.int32, torch.int64):
            continue
        if left := [key for key in unused if key.rpartition(".")[0] == parent] + scales:
            return f"{source.key} is stored as {source.dtype}, and {left[0]} would be left out"
        # A buffer may be a mask that was saved as integers. Those of older models have four dimensions.
        if source.dtype[0] in "IU" and weight.dtype.is_floating_point and (weight.requires_grad or weight.ndim == 2):
            return f"{source.key} is stored as {source.dtype}"
    for name in missing:
        parent = name.rpartition(".")[0]
        if parent and (left := [key for key in scales if f".{parent}." in f".{key}"]):
            return f"it has {left[0]} and no {name}"
    is_quantised = any(weights[name].dtype.itemsize == 1 and weights[name].dtype != torch.bool for name in found)
    if place.is_dir() and not is_quantised and (declared := _declared_quantisation(place)):
        return f"it has a {declared[0]}"
    return ""


def _declared_quantisation(folder: pathlib.Path) -> list[str]:
    config = model_config(folder)
    keys = [f"{key} in config.json" for key in _QUANTISATION_KEYS if config.get(key)]
    return keys + [name for name in _QUANTISATION_FILES if (folder / name).is_file()]
