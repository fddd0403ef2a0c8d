"""Text files as people save them, and the batches cut from them."""

import pytest
import torch

from shardlang.examples import text

SAMPLE = "Naïve shards\nof 文字 🙂\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_line_ends_and_a_byte_order_mark_leave_the_same_text(tmp_path, encoding, newline):
    path = tmp_path / "my notes.txt"
    path.write_bytes(SAMPLE.replace("\n", newline).encode(encoding))
    assert text.read_text(str(path)) == SAMPLE


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_another_encoding_is_refused_by_name(tmp_path, encoding):
    (tmp_path / "notes").write_bytes("Naïve shards".encode(encoding))
    with pytest.raises(ValueError, match="give a UTF-8 text file"):
        text.read_text(str(tmp_path / "notes"))


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 2**20)
    (tmp_path / "big").write_bytes(b"a" * (2**20 + 1))
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        text.read_text(str(tmp_path / "big"))


def test_targets_are_the_next_tokens_and_a_seed_repeats_the_batches():
    first, again = (text.batches(torch.arange(100), 3, 7, seed=1) for _ in range(2))
    tokens, targets = next(first)
    assert tokens.shape == (3, 7)
    assert torch.equal(targets, tokens + 1)
    assert torch.equal(next(again)[0], tokens)
    assert not torch.equal(next(first)[0], tokens)


def test_the_shortest_text_is_one_window():
    tokens, targets = next(text.batches(text.byte_tokens("abc"), 1, 2))
    assert (bytes(tokens[0]), bytes(targets[0])) == (b"ab", b"bc")
