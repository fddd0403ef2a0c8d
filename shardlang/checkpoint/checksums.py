"""Reads a distributed checkpoint, and checks the checksums that `torch.save` writes and `torch.load` ignores."""

from __future__ import annotations

import io
import os
import zipfile
from typing import IO

from shardlang import compat
from shardlang.errors import refuse


class CheckingReader(compat.InspectingReader):
    """Tests each stored piece, which is a zip archive, just before PyTorch reads it. So the disk is read once."""

    def inspect(self, file: IO[bytes], file_name: str, offset: int, length: int) -> None:
        with zipfile.ZipFile(_Window(file, offset, length)) as archive:
            # PyTorch can be told to write no checksums.
            if (name := archive.testzip()) and archive.getinfo(name).CRC:
                what = f"The checkpoint {str(self.path)!r} is damaged: {file_name} fails its checksum."
                raise refuse(what, "The module may be partly loaded. Restore that file, or name an older save.")


class _Window(io.RawIOBase):
    """A range of a file as a file of its own. PyTorch's class for this cannot seek from the end."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self.file, self.start, self.length, self.position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.length)[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.length - self.position)
        self.file.seek(self.start + self.position)
        data = self.file.read(left if size < 0 else min(size, left))
        self.position += len(data)
        return data
