"""The one exception type, and the line of the user's code that it points to."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType, TracebackType

import attrs
import torch

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(torch.__file__) + os.sep, "<shardlang", "<frozen", "<attrs")
_PLUMBING = ("contextlib.py", "functools.py")


def is_users(filename: str) -> bool:
    """Whether a file is the user's code rather than shardlang's or PyTorch's. The examples are users."""
    if filename.startswith(_PACKAGE + "examples"):
        return True
    return not filename.startswith(_LIBRARIES) and not filename.endswith(_PLUMBING)


@attrs.frozen
class Source:
    """A line of the user's code."""

    file: str
    line: int

    @staticmethod
    def here() -> Source:
        """The innermost line of the user's code on the stack."""
        frame: FrameType = sys._getframe(1)
        while frame.f_back is not None and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return Source(frame.f_code.co_filename, frame.f_lineno)

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class ShardTypeError(Exception):
    """A type, a signature or a program that shardlang refuses.

    It is no `TypeError`, because tensor operators swallow those.
    """


def refuse(what: str, advice: str = "", source: Source | None = None) -> ShardTypeError:
    """An error that says what is wrong, shows the user's line, and then says what to do."""
    source = source or Source.here()
    return ShardTypeError(f"{what}\n  {source}    {source.text}\n{advice}".rstrip())


def users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames inside shardlang and PyTorch."""
    if traceback is None:
        return None
    rest = users_frames(traceback.tb_next)
    if not is_users(traceback.tb_frame.f_code.co_filename):
        return rest
    return TracebackType(rest, traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno)
