"""Training text for the examples: reading it, and cutting it into batches."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

MAX_BYTES = 256 * 2**20


def read_text(path: str | None = None) -> str:
    """The text of a file, or Python's own help topics. Raises `ValueError` with the cause if it has none."""
    if path is None:
        return "\n".join(topics.values())
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path!r} is larger than the limit of {MAX_BYTES // 2**20} MiB")
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path!r} is binary, or not UTF-8 (at byte {error.start}); give a UTF-8 text file") from None
    if "\0" in text:
        raise ValueError(f"{path!r} is binary, or UTF-16; give a UTF-8 text file")
    if not text.strip():
        raise ValueError(f"{path!r} is empty")
    return text


def byte_tokens(text: str) -> Tensor:
    """One token for each byte of the text in UTF-8."""
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def batches(tokens: Tensor, batch: int, length: int, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless random windows of `tokens`, with their next tokens. A seed gives every process the same."""
    if len(tokens) <= length:
        raise ValueError(f"the text is too short: it has {len(tokens)} tokens, and needs {length + 1}")
    windows = tokens.unfold(0, length + 1, 1)
    generator = torch.Generator().manual_seed(seed)

    def draw() -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            rows = windows[torch.randint(len(windows), (batch,), generator=generator)]
            yield rows[:, :-1].long().contiguous(), rows[:, 1:].long().contiguous()

    return draw()
