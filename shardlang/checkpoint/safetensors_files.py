"""Reads each rank's share of the weights from safetensors files, a slab at a time."""

from __future__ import annotations

import json
import math
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from shardlang.checkpoint.dcp_tensor import Box, boxes
from shardlang.checkpoint.state_dicts import Mismatch, listed
from shardlang.errors import nearest_names, refuse
from shardlang.runtime.weight import Weight

SLAB_ELEMENTS = 2**21
"""How much of a file is mapped into memory at once, unless one row is larger."""


@attrs.frozen
class _Stored:
    file: pathlib.Path
    key: str
    shape: list[int]


def _open(file: pathlib.Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError) as error:
        raise refuse(f"Cannot read {str(file)!r} as safetensors: {error}.") from None


def _files(path: pathlib.Path) -> list[pathlib.Path]:
    index = path if path.suffix == ".json" else path / "model.safetensors.index.json"
    if index.is_file():
        try:
            return sorted({index.parent / name for name in json.loads(index.read_bytes())["weight_map"].values()})
        except (ValueError, LookupError, TypeError) as error:
            raise refuse(f"Cannot read {str(index)!r} as an index of safetensors files: {error!r}.") from None
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if not files:
        advice = "Give a file, or a folder of them such as huggingface_hub.snapshot_download returns."
        raise refuse(f"There is no safetensors file at {str(path)!r}.", advice)
    return files


def _read(stored: _Stored, box: Box) -> None:
    file, key, row = stored.file, stored.key, math.prod(stored.shape[1:])
    if not box.view.ndim:
        with _open(file) as opened:
            box.view.copy_(opened.get_tensor(key))
        return
    start, rows = box.offsets[0], max(1, SLAB_ELEMENTS // max(row, 1))
    for slab in box.view.split(rows):
        # The pages that a read touches stay with the process until the file is closed.
        with _open(file) as opened:
            slab.copy_(opened.get_slice(key)[start : start + len(slab)][(slice(None), *box.index[1:])])
        start += len(slab)


def load_safetensors(
    weights: Sequence[Weight], path: str | os.PathLike[str], prefix: str, strict: bool, rename: Callable[[str], str]
) -> Mismatch:
    """`prefix` is the name of a base model within a model with a head. The files may be of either."""
    stored: dict[str, _Stored] = {}
    for file in _files(pathlib.Path(path).expanduser()):
        with _open(file) as opened:
            for key in opened.keys():  # noqa: SIM118  (it is no dict)
                if first := stored.get(name := rename(key)):
                    if first.key != key:
                        raise refuse(f"rename gives {name!r} for both {first.key} and {key}.")
                    raise refuse(f"Both {first.file.name} and {file.name} hold {key}.", "Name the file to load.")
                stored[name] = _Stored(file, key, opened.get_slice(key).get_shape())
    keys: dict[Weight, str] = {}
    unused = dict.fromkeys(stored)
    for weight in weights:
        spellings = [*weight.saved_as]
        if prefix:
            spellings += [s for name in weight.saved_as for s in (name.removeprefix(f"{prefix}."), f"{prefix}.{name}")]
        for key in spellings:
            if key in stored:
                keys.setdefault(weight, key)
                unused.pop(key, None)
    missing = [weight.saved_as[0] for weight in weights if weight.saved_as and weight not in keys]
    if strict and missing:
        advice = (
            f"{nearest_names(missing[0], unused)}\nIf the files name them otherwise, pass rename=." if unused else ""
        )
        raise refuse(f"{str(path)!r} lacks {listed(missing)}.", advice)
    for weight, key in keys.items():
        if stored[key].shape != list(weight.value.shape):
            raise refuse(f"{key} has shape {list(weight.value.shape)}, but the file's has {stored[key].shape}.")
    for weight, key in keys.items():
        for box in boxes(weight.value):
            _read(stored[key], box)
    return Mismatch(missing, list(unused))
