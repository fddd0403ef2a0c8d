"""Replaces the model in a Hugging Face folder, so that the folder never loads as a mix of two saves.

A save is written into a subfolder `.unfinished-save-*`, which is renamed to `.finished-save` once it is complete. Its
files then move into the folder, and last of all the one that loaders start from. If that is interrupted,
`finish_save` does the rest.
"""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence

from shardlang.errors import refuse

_UNFINISHED, _FINISHED, _STALE = ".unfinished-save", ".finished-save", "stale-files.json"
# The file that loaders start from: all the weights, or their index.
_ENTRY = re.compile(r"(adapter_)?model(\.[^-]+)?\.safetensors|model\.safetensors\.index(\..+)?\.json")
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.)")
_DISTRIBUTED_PART = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")


@contextlib.contextmanager
def new_save(folder: pathlib.Path, is_model: bool, variant: str | None, extra: Sequence[str]) -> Iterator[pathlib.Path]:
    """Gives an empty folder to save into. Unless the block raises, that replaces the model or adapter in `folder`.

    `extra` names further files from which this kind of model takes weights.
    """
    if folder.is_file():
        raise refuse(f"{str(folder)!r} is a file, and a model needs a folder.")
    finish_save(folder)
    if is_model and (folder / "adapter_config.json").exists():
        what = f"{str(folder)!r} holds an adapter, which transformers would apply to the model that is saved there."
        raise refuse(what, "Save the model to another folder.")
    for interrupted in folder.glob(f"{_UNFINISHED}-*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    # With a name of its own, a save cannot add files to another that runs at the same time.
    staged = folder / f"{_UNFINISHED}-{uuid.uuid4().hex[:8]}"
    staged.mkdir(parents=True)
    try:
        # PEFT updates the model card that it finds.
        if (folder / "README.md").is_file():
            shutil.copyfile(folder / "README.md", staged / "README.md")
        yield staged
        _prepare(folder, staged, is_model, variant, extra)
    except BaseException:
        shutil.rmtree(staged, ignore_errors=True)
        raise
    staged.rename(folder / _FINISHED)
    finish_save(folder)


def finish_save(folder: pathlib.Path) -> None:
    """Moves a complete save into the folder, if one is waiting. It can be interrupted and called again."""
    staged = folder / _FINISHED
    if not os.path.isdir(staged):
        return
    if (staged / _STALE).exists():
        for name in json.loads((staged / _STALE).read_text()):
            (folder / name).unlink(missing_ok=True)
        (staged / _STALE).unlink()
    for name in sorted(_files(staged), key=_is_entry):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    shutil.rmtree(staged)


def _files(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _is_entry(name: pathlib.Path) -> bool:
    return bool(_ENTRY.fullmatch(name.name)) and not _PART.search(name.name)


def _prepare(
    folder: pathlib.Path, staged: pathlib.Path, is_model: bool, variant: str | None, extra: Sequence[str]
) -> None:
    """Lists the files that must go before the new ones come, and has everything reach the disk."""
    names = _files(staged)
    places = {name.parent for name in names if _is_entry(name)}
    stale = [place / name for place in sorted(places) for name in _old_weights(folder / place, is_model, variant)]
    if is_model:
        others = map(pathlib.Path, ["generation_config.json", *extra])
        stale += [name for name in others if name not in names and (folder / name).exists()]
    for name in names:
        if name not in stale and (folder / name).is_file() and filecmp.cmp(folder / name, staged / name, False):
            (staged / name).unlink()
    # Where one file takes the place of another, a single rename does it, and the folder loads at every moment.
    if (changed := [name for name in _files(staged) if name.name != "README.md"]) != stale or len(changed) > 1:
        (staged / _STALE).write_text(json.dumps([name.as_posix() for name in stale]))
    for name in _files(staged):
        with open(staged / name, "ab") as file:
            os.fsync(file.fileno())


def _old_weights(folder: pathlib.Path, is_model: bool, variant: str | None) -> list[str]:
    """The weight files that a save replaces. The one that loaders prefer goes last, so that no other shows."""
    tag = f".{variant}" if variant else ""
    order = ["adapter_model.bin", "adapter_model.safetensors"]
    if is_model:
        order = [f"pytorch_model.bin.index{tag}.json", f"pytorch_model{tag}.bin"]
        order += [f"model.safetensors.index{tag}.json", f"model{tag}.safetensors"]
    present = sorted(os.listdir(folder)) if folder.is_dir() else []
    parts = [name for name in present if _PART.search(name) and _PART.sub("", name) in order]
    # transformers prefers the files of its distributed checkpoint to all others.
    parts += [name for name in present if is_model and not variant and _DISTRIBUTED_PART.fullmatch(name)]
    return [name for name in order if name in present] + parts
