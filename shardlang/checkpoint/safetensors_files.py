"""Which safetensors files and tensors a path holds, and how to read a box of one of them, a slab at a time."""

from __future__ import annotations

import json
import math
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from shardlang.errors import Source, refuse
from shardlang.runtime.boxes import Box

SLAB_ELEMENTS = 2**21
"""How much of a file is mapped into memory at once, unless one row is larger."""

DTYPES = {
    **{"BOOL": torch.bool, "C64": torch.complex64, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{n}": getattr(torch, f"{kind}{n}") for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}
"""By the names that the format gives them."""

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_PART = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")


@attrs.frozen
class StoredTensor:
    """A tensor in a safetensors file."""

    file: pathlib.Path
    key: str
    shape: list[int]
    dtype: str
    """As the format spells it, such as "BF16" or "F8_E4M3"."""


def stored_tensors(path: pathlib.Path) -> dict[str, StoredTensor]:
    """Every tensor of `weight_files(path)` by its key. Only the files' headers are read."""
    stored: dict[str, StoredTensor] = {}
    for file in weight_files(path):
        with _open(file) as opened:
            for key in opened.keys():  # noqa: SIM118  (it is no dict)
                if key in stored:
                    raise refuse(f"Both {stored[key].file.name} and {file.name} hold {key}.", "Name the file to load.")
                header = opened.get_slice(key)
                stored[key] = StoredTensor(file, key, header.get_shape(), header.get_dtype())
    return stored


def weight_files(path: pathlib.Path) -> list[pathlib.Path]:
    """The files that a path stands for: a file itself, those that an index names, or the weights in a folder.

    In a folder, these are the files that transformers' `from_pretrained` takes. Where it takes none, they are all
    the safetensors files.
    """
    if path.is_dir():
        path = _chosen_by_transformers(path) or path
    if path.is_dir():
        files = _all_files(path)
    elif not path.exists():
        files = []
    else:
        files = _indexed_files(path) if path.suffix.lower() == ".json" else [path]
    if not files:
        advice = "Give a file, or a folder of them such as huggingface_hub.snapshot_download returns."
        raise refuse(f"There is no safetensors file at {str(path)!r}.", advice)
    return files


def model_config(folder: pathlib.Path) -> dict[str, Any]:
    """The `config.json` of a folder, or nothing."""
    file = folder / "config.json"
    config = _json(file, "a model's configuration") if file.is_file() else {}
    return config if isinstance(config, dict) else {}


def read_box(stored: StoredTensor, box: Box) -> None:
    """Fills `box.view` with the part of the stored tensor that starts at `box.offsets`, in the view's dtype."""
    for slab in _slabs(stored, box):
        # The pages that a read touches stay with the process until the file is closed.
        with _open(stored.file) as opened:
            slab.view.copy_(_slice(opened, stored.key, slab.index))


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two stored tensors hold the same numbers."""
    if first.shape != second.shape:
        return False
    for slab in _slabs(first, Box.whole(torch.empty(first.shape, device="meta"))):
        with _open(first.file) as one, _open(second.file) as other:
            a, b = _slice(one, first.key, slab.index).double(), _slice(other, second.key, slab.index).double()
            if not torch.allclose(a, b, rtol=0, atol=0, equal_nan=True):
                return False
    return True


def _slabs(stored: StoredTensor, box: Box) -> Iterator[Box]:
    if not box.view.ndim:
        yield box
    elif box.view.numel():
        rows = max(1, SLAB_ELEMENTS // math.prod(stored.shape[1:]))
        for start in range(0, len(box.view), rows):
            yield Box(torch.Size([box.offsets[0] + start, *box.offsets[1:]]), box.view[start : start + rows])


def _slice(opened: Any, key: str, index: tuple[slice, ...]) -> torch.Tensor:
    return opened.get_slice(key)[index[0]][(slice(None), *index[1:])] if index else opened.get_tensor(key)


def _open(file: pathlib.Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError) as error:
        raise refuse(f"Cannot read {str(file)!r} as safetensors: {error}.") from None


def _json(file: pathlib.Path, meaning: str) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, OSError) as error:
        raise refuse(f"Cannot read {str(file)!r} as {meaning}: {error}.") from None


def _indexed_files(index: pathlib.Path) -> list[pathlib.Path]:
    meaning = "an index of safetensors files"
    contents = _json(index, meaning)
    names = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise refuse(f'Cannot read {str(index)!r} as {meaning}: it needs a "weight_map" from keys to file names.')
    return sorted({index.parent / name for name in names.values()})


def _chosen_by_transformers(folder: pathlib.Path) -> pathlib.Path | None:
    if named := model_config(folder).get("transformers_weights"):
        return folder / str(named)
    single, index = folder / _SINGLE_FILE, folder / _INDEX
    if single.is_file():
        # save_pretrained removes old parts, but not an old single file.
        if index.is_file() and any(folder.glob("model-*-of-*[0-9].safetensors")):
            source = Source.here()
            message = f"{str(folder)!r} holds two sets of weights. Like from_pretrained, this reads {_SINGLE_FILE}. "
            warnings.warn_explicit(f"{message}For the other, name {_INDEX}.", UserWarning, source.file, source.line)
        return single
    if index.is_file():
        return index
    if pickled := [name for name in _PICKLED if (folder / name).is_file()]:
        advice = "Load it with from_pretrained and write it again with save_pretrained, or name a safetensors file."
        raise refuse(f"There is no safetensors file of the model in {str(folder)!r}, only {pickled[0]}.", advice)
    return None


def _all_files(folder: pathlib.Path) -> list[pathlib.Path]:
    # macOS leaves a hidden "._" file beside each one that it copies to another file system.
    files = sorted(folder.glob("[!.]*.safetensors"))
    names = {file.name for file in files}
    for stem, number, count, suffix in (part.groups() for name in names if (part := _PART.fullmatch(name))):
        present = sum(f"{stem}-{n:0{len(number)}d}-of-{count}{suffix}" in names for n in range(int(count) + 1))
        if present < int(count):
            raise refuse(f"{str(folder)!r} has only {present} of the {int(count)} files {stem}-*-of-{count}{suffix}.")
    return files
