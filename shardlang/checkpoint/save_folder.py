"""A folder of numbered checkpoints: which of them are complete, and which files are ours to remove.

Each save is a distributed checkpoint in a new subfolder. Two files of our own lie beside PyTorch's:

- `written-by-shardlang` holds the subfolder's name, so a copy under another name is the user's and is never pruned.
- `unfinished` is there while the save is written or removed, which tells an interrupted save from a damaged one.
"""

from __future__ import annotations

import itertools
import math
import os
import pathlib
import re
import uuid
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
from torch.distributed.checkpoint import FileSystemReader, Metadata, TensorStorageMetadata

from shardlang.errors import Source, refuse
from shardlang.runtime.mesh import Mesh

_METADATA, _SIGNATURE, _UNFINISHED = ".metadata", "written-by-shardlang", "unfinished"
_DATA_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata\.tmp")
_SUBFOLDER = re.compile(r"save-([0-9]{6,})")
_T = TypeVar("_T")


def write(root: pathlib.Path, mesh: Mesh, keep: int, save: Callable[[pathlib.Path], None]) -> pathlib.Path:
    """Calls `save` on a new subfolder. Once that is known to be complete, removes all but the newest `keep`."""
    if not isinstance(keep, int) or keep < 1:
        raise refuse(f"keep is how many checkpoints stay, so it must be at least 1, but is {keep!r}.")
    name, signature = on_first_rank(mesh, lambda: _start(root))
    path = root / name
    sees_it = on_every_rank(mesh, lambda: _signature(path) == signature)
    if not all(sees_it):
        on_first_rank(mesh, lambda: _remove(path))
        what = f"Rank {sees_it.index(False)} does not see the folder that rank 0 saves to, so nothing was saved."
        raise refuse(what, f"Give every rank the same folder, on a file system that they share. Here it is {root}.")
    save(path)
    if damage := on_first_rank(mesh, lambda: _inspect(path).damage):
        raise refuse(f"The save in {str(path)!r} failed: {damage}.", "The earlier saves have been kept.")
    on_first_rank(mesh, lambda: _finish(path, keep))
    return path


def newest(root: pathlib.Path, mesh: Mesh) -> tuple[pathlib.Path, Metadata]:
    """The newest complete checkpoint in `root`, or `root` itself. It warns of newer ones that are damaged."""
    names = set().union(*on_every_rank(mesh, lambda: [path.name for path in _subfolders(root)]))
    damaged = []
    for path in [*(root / name for name in sorted(names, key=_number, reverse=True)), root]:
        found = _inspect_together(path, mesh)
        if found.damage:
            damaged.append(f"The checkpoint {str(path)!r} is damaged: {found.damage}.")
        elif found.metadata is not None:
            if damaged:
                source, message = Source.here(), " ".join([*damaged, f"Loading the older {str(path)!r}."])
                warnings.warn_explicit(message, UserWarning, source.file, source.line)
            return path, found.metadata
    if damaged:
        raise refuse("\n".join(damaged), "Restore that file. To start afresh, move the checkpoint away.")
    raise FileNotFoundError(f"There is no complete checkpoint in {str(root)!r}.")


def on_every_rank(mesh: Mesh, function: Callable[[], _T]) -> list[_T]:
    """Each process's result. An error on one is raised on all, so that none is left waiting."""
    outcome: Any
    try:
        outcome = function()
    except Exception as error:
        outcome = error
    outcomes = mesh.backend.share([outcome])
    for found in (outcome, *outcomes):
        if isinstance(found, Exception):
            raise found
    return outcomes


def on_first_rank(mesh: Mesh, function: Callable[[], _T]) -> _T:
    results: list[Any] = on_every_rank(mesh, lambda: function() if mesh.rank == 0 else None)
    return results[0]


def _number(name: str) -> int:
    return int(name.removeprefix("save-"))


def _subfolders(root: pathlib.Path) -> list[pathlib.Path]:
    """Whatever is named like a save, oldest first."""
    if root.is_file():
        raise refuse(f"{str(root)!r} is a file, and checkpoints need a folder.")
    names = filter(_SUBFOLDER.fullmatch, os.listdir(root)) if root.exists() else ()
    return [root / name for name in sorted(names, key=_number)]


def _signature(path: pathlib.Path) -> bytes:
    file = path / _SIGNATURE
    return file.read_bytes() if file.is_file() else b""


@attrs.frozen
class _Contents:
    """What a folder holds. With neither field set, it is an interrupted save or no save at all."""

    metadata: Metadata | None = None
    damage: str = ""


def _inspect(path: pathlib.Path, files: slice = slice(None)) -> _Contents:
    """Reads the metadata, and checks that the data files it names (or a slice of them) are there and long enough."""
    if path.is_symlink() and not path.exists():
        return _Contents(damage=f"it is a link to {os.readlink(path)!r}, which does not exist")
    if not path.is_dir():
        return _Contents()
    if not os.path.lexists(path / _METADATA):
        return _Contents(damage=f"{_METADATA} is missing" if _was_finished(path) else "")
    try:
        metadata = FileSystemReader(path).read_metadata()
        ends: dict[str, int] = {}
        for place in metadata.storage_data.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    except Exception as error:  # Unpickling a damaged file can raise anything.
        return _Contents(damage=f"{_METADATA} cannot be read ({error!r})")
    for name, end in sorted(ends.items())[files]:
        if not (path / name).is_file():
            return _Contents(metadata, f"{name} is missing")
        if (size := (path / name).stat().st_size) < end:
            return _Contents(metadata, f"{name} has only {size:,} of its {end:,} bytes")
    for key, entry in metadata.state_dict_metadata.items():
        # PyTorch would load the rest of such a tensor from nowhere, and say nothing.
        if isinstance(entry, TensorStorageMetadata) and _has_gaps(entry):
            return _Contents(metadata, f"it holds only some ranks' shards of {key}")
    return _Contents(metadata)


def _has_gaps(tensor: TensorStorageMetadata) -> bool:
    return sum(math.prod(chunk.sizes) for chunk in tensor.chunks) < math.prod(tensor.size)


def _was_finished(path: pathlib.Path) -> bool:
    """Whether a folder without metadata once held a complete checkpoint."""
    names = os.listdir(path)
    if _UNFINISHED in names:
        return False
    if _SIGNATURE in names:
        return True
    # Release 0.1 wrote neither file. It removed its first subfolder only after some save was complete.
    return any(map(_DATA_FILE.fullmatch, names)) and not (path.parent / "save-000001").exists()


def _inspect_together(path: pathlib.Path, mesh: Mesh) -> _Contents:
    """The same verdict on every rank, each of which checks its share of the files."""
    own: list[_Contents] = []

    def look() -> tuple[Any, str]:
        own.append(_inspect(path, slice(mesh.rank, None, mesh.size // len(mesh.backend.ranks))))
        metadata: Any = own[0].metadata
        return metadata and (metadata.storage_meta.save_id,), own[0].damage

    identities, damage = zip(*on_every_rank(mesh, look))
    if len(set(identities)) > 1:
        raise refuse(f"The ranks see different checkpoints at {str(path)!r}.", "Use a folder that all of them share.")
    return _Contents(own[0].metadata, next(filter(None, damage), ""))


def _start(root: pathlib.Path) -> tuple[str, bytes]:
    """Makes the next subfolder, and returns its name and its signature."""
    saves = [p for p in _subfolders(root) if p.is_symlink() or _signature(p) or (p / _METADATA).exists()]
    numbers = itertools.count(_number(saves[-1].name) + 1 if saves else 1)
    path = next(p for number in numbers if not os.path.lexists(p := root / f"save-{number:06d}"))
    path.mkdir(parents=True)
    (path / _UNFINISHED).touch()
    signature = f"{path.name} {uuid.uuid4()}\n".encode()
    (path / _SIGNATURE).write_bytes(signature)
    return path.name, signature


def _finish(path: pathlib.Path, keep: int) -> None:
    """Marks a save as finished, and prunes those before it. A damaged one does not count towards `keep`."""
    (path / _UNFINISHED).unlink()
    kept = 1
    for old in reversed(_subfolders(path.parent)):
        try:
            if _number(old.name) >= _number(path.name) or not _is_ours(old):
                continue
            found = _Contents() if kept >= keep else _inspect(old)
            if found == _Contents():
                _remove(old)
            elif not found.damage:
                kept += 1
        except OSError as error:
            # The new save is safe, so this is no reason to stop training.
            warnings.warn(f"The old checkpoint {str(old)!r} could not be removed: {error}", stacklevel=1)


def _is_ours(path: pathlib.Path) -> bool:
    """Whether `write` made this subfolder under this name."""
    if path.is_symlink() or not path.is_dir():
        return False
    if signature := _signature(path):
        return signature.split()[:1] == [path.name.encode()]
    # Release 0.1 wrote no signature. Its saves have keys of their own, and PyTorch recorded where they were written.
    metadata: Any = _inspect(path, slice(0)).metadata
    if metadata is None or not {"random.calls", "extra"} <= metadata.state_dict_metadata.keys():
        return False
    return pathlib.Path(metadata.storage_meta.checkpoint_id or "").name == path.name


def _remove(path: pathlib.Path) -> None:
    """Removes the files of one of our saves, and the subfolder unless the user has put something in it."""
    if not os.path.lexists(path / _UNFINISHED):
        (path / _UNFINISHED).touch()
    for name in (_METADATA, *filter(_DATA_FILE.fullmatch, os.listdir(path)), _SIGNATURE, _UNFINISHED):
        (path / name).unlink(missing_ok=True)
    if not os.listdir(path):
        path.rmdir()
