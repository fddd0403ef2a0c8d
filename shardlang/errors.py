"""The one exception type, and the line of the user's code that it points to."""

from __future__ import annotations

import difflib
import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import Any, TypeVar, cast

import attrs
import torch

PACKAGE = os.path.dirname(__file__) + os.sep
GENERATED = "<shardlang"
"""How the file name of generated code begins."""
_LIBRARIES = (PACKAGE, os.path.dirname(torch.__file__) + os.sep, GENERATED, "<frozen", "<attrs")
_PLUMBING = ("contextlib.py", "functools.py")
_CALLERS_OF_TORCH = tuple(
    os.path.join(PACKAGE, *name.split("/"))
    for name in (
        "graph/probing.py",
        *(f"tracing/{n}.py" for n in ("inference/shapes", "modes", "data_dependent/tensor_indices", "tracer")),
    )
)
"""Where the user's own ops are handed to PyTorch, so that what they raise is about the user's code."""


def is_users(filename: str) -> bool:
    """Whether a file is the user's code rather than shardlang's or PyTorch's. The examples are users."""
    if filename.startswith(PACKAGE + "examples"):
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

    @property
    def place(self) -> str:
        """The file's name, or a notebook cell's, as "In[3]"."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)
        return cell[1] if cell else os.path.basename(self.file)

    def __str__(self) -> str:
        return f"{self.place}:{self.line}"


class ShardTypeError(Exception):
    """A type, a signature or a program that shardlang refuses.

    It is no `TypeError`, because tensor operators swallow those.
    """

    needs_data = False
    """Whether the cause is code that reads a tensor's values, which a trace does not have."""
    is_write = False
    """Whether the cause is a write into a tensor from outside the trace."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback: the user's calls that led here, and the message."""
        # The first frame is that of IPython, which runs the cell.
        entries = entries_of(self.__traceback__)[1:]
        calls = dict.fromkeys(Source(_file(entry), entry.tb_lineno) for entry in entries if is_users(_file(entry)))
        lines = [line for call in calls if (line := f"  {call}    {call.text}") not in str(self)]
        return [f"\x1b[31mShardTypeError\x1b[0m: {self}", *(["Reached through:", *lines] if lines else [])]


def refuse(what: str, advice: str = "", source: Source | None = None) -> ShardTypeError:
    """An error that says what is wrong, shows the user's line, and then says what to do."""
    source = source or Source.here()
    return ShardTypeError(f"{what}\n  {source}    {source.text}\n{advice}".rstrip())


def users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames inside shardlang and PyTorch."""
    kept = None
    for entry in reversed(entries_of(traceback)):
        if is_users(_file(entry)):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def shorten_traceback(error: Exception) -> None:
    """Leaves an error from a trace only the user's frames. One that shardlang did not mean to raise keeps them all."""
    files = (_file(entry) for entry in reversed(entries_of(error.__traceback__)))
    raiser = next((file for file in files if is_users(file) or file.startswith(PACKAGE)), "")
    if not (isinstance(error, ShardTypeError) or is_users(raiser) or raiser in _CALLERS_OF_TORCH):
        return
    # A refusal explains itself, whatever shardlang caught on the way to it.
    error.__suppress_context__ |= isinstance(error, ShardTypeError)
    chain: list[BaseException] = [error]
    for link in chain:
        link.__traceback__ = users_frames(link.__traceback__)
        chain += [cause for cause in (link.__cause__, link.__context__) if cause is not None and cause not in chain]


def entries_of(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _file(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except ShardTypeError as error:
            shorten_traceback(error)
            # Before Python 3.11, a bare `raise` would bring the long traceback back.
            raise error

    return cast(_Function, call)


def nearest_names(word: str, names: Iterable[str]) -> str:
    """A sentence that lists the names most like `word`. Those that differ only in a number count as one."""
    globs = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in names))

    def likeness(glob: str) -> float:
        # A pattern often leaves out the start of a name, so the end is compared too.
        tail = glob[-len(word.lstrip("*")) :]
        return max(difflib.SequenceMatcher(None, word.lower(), text.lower()).ratio() for text in (glob, tail))

    best = sorted(globs, key=likeness, reverse=True)[:4]
    return f"The nearest are {', '.join(map(repr, best))}." if best else "It has none."
