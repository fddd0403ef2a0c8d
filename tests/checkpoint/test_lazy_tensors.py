"""A box of a lazy tensor equals that box of the plain result, and reads little more than itself."""

import copy
import itertools
import random

import pytest
import torch

from shardlang import ShardTypeError
from shardlang.checkpoint import lazy_tensors
from shardlang.checkpoint.lazy_tensors import Contents, LazyTensor

PLAIN = torch.arange(4 * 6 * 10.0).view(4, 6, 10) / 7
MOVES = {
    "cast twice": lambda x: x[...].bfloat16().float(),
    "permute": lambda x: x.permute(2, 0, 1).contiguous().transpose(-1, 0)[1].t(),
    "slice": lambda x: x[1:, -4:-1, -1],
    "cat": lambda x: torch.cat([*x.split([1, 5], -2)[::-1], x[:, :0], torch.ones(4, 2, 10)], 1),
    "stack": lambda x: torch.stack([part.squeeze(0) for part in x.chunk(4)], -1),
    "unbind": lambda x: torch.stack(x.unbind(1)[::-1]),
}
RESHAPES = {
    "interleave": lambda x: x.reshape(4, 3, 2, 10).transpose(1, 2).reshape(x.shape),
    "halves": lambda x: x.reshape(2, 12, 10).transpose(0, 1).reshape(24, 10),
    "scalar": lambda x: x[1, 2, 3:4].reshape(())[None, None],
    **{str(shape): lambda x, shape=shape: x.reshape(shape) for shape in [(240,), (3, 1, 80), (1, 8, 3, 5, 2, 1)]},
}
OTHERS = {"arithmetic": lambda x: (x * 2 + PLAIN).view(24, 10).t(), "steps": lambda x: x[::2].max(1).values}


def lazy(read):
    def fill(box):
        read.append(box.view.numel())
        box.view.copy_(PLAIN[box.index])

    return LazyTensor(Contents(PLAIN.shape, PLAIN.dtype, fill))


@pytest.mark.parametrize("name", [*MOVES, *RESHAPES, *OTHERS])
@pytest.mark.parametrize("slab", [7, 1000])
def test_any_box_has_the_plain_numbers(name, slab, monkeypatch):
    monkeypatch.setattr(lazy_tensors, "SLAB_ELEMENTS", slab)
    function, read, choose = (MOVES | RESHAPES | OTHERS)[name], [], random.Random(0).choice
    contents, expected = function(lazy(read)).contents, function(PLAIN)
    assert not read and torch.cat([part.flatten() for part in contents.slabs()]).equal(expected.flatten())
    for _ in range(20):
        sides = [choose(list(itertools.combinations(range(size + 1), 2))) for size in expected.shape]
        read.clear()
        found = contents.copy_of([start for start, _ in sides], [stop - start for start, stop in sides])
        assert found.equal(expected[tuple(slice(*side) for side in sides)])
        assert name not in MOVES or sum(read) <= found.numel()
        assert name not in RESHAPES or max(read) <= slab


def test_questions_about_the_numbers_are_answered():
    x = lazy([])
    assert torch.equal(x, PLAIN) and not torch.equal(x, x + 1) and not torch.equal(x, x[1:])
    assert x[0, 0, 7].item() == 1 and len(x.nonzero()) == 239


def test_an_operand_without_data_is_refused():
    with pytest.raises(ShardTypeError, match="meta device"):
        torch.cat([lazy([]), PLAIN.to("meta")]).contents.whole()


def test_new_data_replaces_the_contents_and_a_write_is_refused():
    x = torch.nn.Parameter(lazy([]))
    before = copy.deepcopy(x)
    x.data = torch.nn.functional.pad(x.data, (0, 1))
    assert x.shape == (4, 6, 11) and x.contents.whole()[..., :10].equal(PLAIN)
    assert isinstance(before, torch.nn.Parameter) and before.contents.whole().equal(PLAIN)
    with pytest.raises(ShardTypeError, match="writes into a weight"):
        x.data.mul_(2)
