"""Image features placed among the tokens of a split batch."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.reference import agrees, randn

MESH = sl.Mesh.simulated({"dp": 3, "tp": 2})
ROWS = "<dp: S(0)>"


def place(tokens, mask, features):
    return tokens.masked_scatter(mask, features)


def place_in_place(tokens, mask, features):
    return tokens.clone().masked_scatter_(mask.expand_as(tokens), features)


def place_in_a_checkpoint(*args):
    return checkpoint(place, *args, use_reentrant=False)


def batch(images_by_row, spare=0):
    """Tokens, a mask and features. An image takes two tokens."""
    mask = torch.arange(5).flip(0) < 2 * torch.tensor(images_by_row)[:, None]
    return randn(len(images_by_row), 5, 4), mask[..., None], randn(sum(images_by_row) + spare, 2, 4, seed=1)


def moves_features(plan):
    return any(c.axes == ("dp",) and c.kind != "all_reduce" for c in plan.collectives)


@pytest.mark.parametrize(
    ("images_by_row", "spare", "is_local"),
    [
        pytest.param([1, 1, 1], 0, True, id="even"),
        pytest.param([1, 1, 0, 2, 1], 0, True, id="uneven"),
        pytest.param([1, 1, 1, 1], 0, True, id="a rank with no row"),
        pytest.param([1, 1, 0], 0, True, id="a rank with no image"),
        pytest.param([0, 1, 1], 0, False, id="another rank's image"),
        pytest.param([1, 2, 0], 0, False, id="only the first rank fits"),
        pytest.param([1, 1, 0], 1, False, id="a spare image"),
    ],
)
def test_features_move_only_if_a_rank_needs_those_of_another(images_by_row, spare, is_local):
    _, plan = agrees(place, MESH, *((x, ROWS) for x in batch(images_by_row, spare)))
    assert moves_features(plan) != is_local


@pytest.mark.parametrize("function", [place_in_a_checkpoint, place_in_place])
def test_other_spellings(function):
    _, plan = agrees(function, MESH, *((x, ROWS) for x in batch([1] * 6)))
    assert function is place_in_place or not moves_features(plan)


@pytest.mark.parametrize(
    "types",
    [
        ("<dp: S(0), tp: P>", "<dp: I>", "<dp: S(0), tp: S(2)>"),
        ("<dp: S(0), tp: S(1)>", ROWS, ROWS),
        ("<dp: S(0), tp: S(0)>", ROWS, "<dp: S(0), tp: S(0)>"),
        ("<dp: S(0), tp: S(0)>", ROWS, "<tp: S(0), dp: S(0)>"),
        ("<dp: S(0, blocks=2)>", ROWS, ROWS),
    ],
)
def test_other_layouts(types):
    agrees(place, MESH, *zip(batch([1] * 6), types))


def test_each_call_goes_by_its_own_mask():
    fn = sl.shard_fn(place)
    for images_by_row in ([1, 1, 1], [2, 1, 0], [1, 1, 1], [1] * 6, [2, 2, 0, 1, 0, 1], [1] * 9, [1, 1, 0, 2, 1]):
        args = batch(images_by_row)
        torch.testing.assert_close(fn(*(sl.shard(x, ROWS, MESH) for x in args)).full(), place(*args))


def test_a_plan_without_data_takes_each_rank_to_hold_its_own_images():
    mesh = sl.Mesh.abstract({"dp": 3})
    plan = sl.shard_fn(place).plan(*(sl.shard(x.detach().to("meta"), ROWS, mesh) for x in batch([1] * 6)))
    assert not moves_features(plan) and plan.reads[0].startswith("masked_scatter")


def on_processes():
    mesh = sl.Mesh.distributed({"dp": 4})
    for images_by_row in ([1, 1, 1, 0], [0, 2, 1, 1], [1, 1, 2, 0, 1]):
        agrees(place, mesh, *((x, ROWS) for x in batch(images_by_row)))


def test_real_ranks_agree_with_one_device(ranks):
    ranks.run(on_processes)
