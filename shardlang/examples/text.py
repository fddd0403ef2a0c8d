"""Training text for the examples: reading it, and cutting it into batches."""

import codecs
import os
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor

MAX_BYTES = 256 * 2**20

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: str | None = None) -> str:
    """The text of a file, or Python's own help topics. Raises `ValueError` with the cause if it has none."""
    if path is None:
        return "\n".join(topics.values())
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path!r} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise ValueError(f"{path!r} is binary, or UTF-16 with no byte-order mark; give a UTF-8 text file")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path!r} is binary, or in an unknown encoding (at byte {error.start}); give a UTF-8 text file"
        ) from None
    if not text.strip():
        raise ValueError(f"{path!r} is empty")
    return text.replace("\r\n", "\n")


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
