"""Replaces one step of a Hugging Face function for the length of a call, so that the rest of it runs as it is."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

_lock = threading.RLock()


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """On this thread, `owner.name(*args)` calls `replacement(original, *args)`. Other threads get the original."""
    with _lock:
        original, thread = getattr(owner, name), threading.get_ident()

        def call(*args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == thread
            return replacement(original, *args, **kwargs) if ours else original(*args, **kwargs)

        with mock.patch.object(owner, name, staticmethod(call) if isinstance(owner, type) else call):
            yield
