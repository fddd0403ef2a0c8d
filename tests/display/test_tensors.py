"""Pictures of meshes and values say what the ranks really hold."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from tests.display.reading import Page
from tests.ranks import counting

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})
HUGE = sl.Mesh.abstract({"dp": 512, "tp": 8})
CUBE = sl.Mesh.simulated({"a": 2, "b": 2, "c": 2})


@pytest.mark.parametrize(
    ("mesh", "shape", "type"),
    [
        (MESH, (4, 6), "<dp: S(1), tp: S(0)>"),
        (MESH, (10,), "<tp: S(0), dp: S(0)>"),
        (MESH, (3, 12), "<tp: S(1, blocks=(4, 1, 1))>"),
        (MESH, (), "<dp: R>"),
        (CUBE, (3, 2, 4, 5), "<a: S(3), b: S(0), c: S(2)>"),
        (CUBE, (5, 2, 3), "<c: S(0), a: S(0)>"),
    ],
)
def test_each_tile_names_indices_that_its_ranks_hold_and_the_tiles_cover_each_shard(mesh, shape, type):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    x = sl.shard(whole, type, mesh)
    drawn = [[] for _ in x.shards]
    for line in x.diagram().splitlines():
        if (found := re.fullmatch(r"\s*\[(.*)\]\s+ranks? (.*)", line)) and "empty" not in line:
            index = tuple(slice(*(int(n) if n else None for n in p.split(":"))) for p in found[1].split(", ") if p)
            for rank in found[2].split(", "):
                drawn[int(rank)] += whole[index].flatten().tolist()
            (tile,) = (tile for tile in Page(x).tiles if tile["title"] == f"[{found[1]}]")
            assert re.match(f"ranks? {found[2]}", tile["text"])
    assert [sorted(values) for values in drawn] == [sorted(shard.flatten().tolist()) for shard in x.shards]


def test_a_small_tensor_shows_its_values_in_their_tiles():
    page = Page(sl.shard(torch.arange(10, 18), "<tp: S(0, blocks=2)>", sl.Mesh.simulated({"tp": 2})))
    assert [tile["text"] for tile in page.tiles] == ["rank 010 11", "rank 112 13", "rank 014 15", "rank 116 17"]
    assert "block 1" in page.text


@settings(max_examples=100)
@given(st.data())
def test_in_any_layout_a_tile_shows_values_that_its_first_rank_holds(data):
    mesh = data.draw(sl.testing.meshes())
    shape = data.draw(st.lists(st.integers(0, 6), max_size=4))
    x = data.draw(sl.testing.sharded(mesh, shape, data.draw(sl.testing.types(mesh, shape, kinds="IRPSV"))))
    elements = Page(x).elements
    assert str(x.type) in x.diagram() and any("title" in element for element in elements)
    for tile, label, body in zip(elements, elements[1:], elements[2:]):
        if "title" in tile and label["text"] + body["text"] == tile["text"] and label["tag"] == "div":
            shard = x.shards[int(re.search(r"\d+", label["text"])[0])]
            assert set(body["text"].split()) <= {f"{value:.4g}" for value in shard.flatten().tolist()}


def test_replicas_are_stacked_and_empty_shards_are_dashed():
    page = Page(sl.shard(torch.zeros(1, 64), "<tp: S(0)>", MESH))
    held, empty = page.tiles
    assert (held["text"], empty["text"]) == ("ranks 0, 2", "ranks 1, 3")
    assert "box-shadow" in held["style"] and "dashed" in empty["style"] and "1 of 2 empty" in page.text


def test_a_pending_sum_is_its_terms_joined_by_plus():
    page = Page(sl.from_local([torch.tensor(n) for n in (3, 4, 3, 4)], "<tp: P>", MESH))
    assert "ranks 0, 23term tp=0+ranks 1, 34term tp=1" in page.text
    assert all("gradient" in tile["style"] for tile in page.tiles)


def test_ragged_pieces_each_show_their_own_shape():
    x = sl.from_local([torch.ones(n, 20) for n in (3, 3, 0, 0)], "<dp: V>", MESH)
    for text in (Page(x).text, x.diagram()):
        assert "piece dp=0 [3, 20]" in text and "piece dp=1 [0, 20]" in text


@pytest.mark.parametrize(
    "type", ["<tp: S(0), dp: S(0)>", "<dp: S(0), tp: S(1)>", "<dp: P, tp: P>", "<dp: R, tp: S(2)>"]
)
def test_4096_ranks_fit_in_a_small_picture(type):
    x = sl.shard(torch.empty(8192, 8192, 128, device="meta"), type, HUGE)
    page = Page(x)
    assert len(page.tiles) <= 48 and len(page.html) < 30_000 and len(x.diagram().splitlines()) < 60
    assert page.tiles[-1]["text"].endswith("4095")


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(0,), (2, 0), (3, 1)])
def test_any_dtype_and_shapes_with_no_elements_draw(dtype, shape):
    page = Page(sl.shard(torch.ones(shape).to(dtype), "<tp: S(0)>", MESH))
    assert page.tiles and str(dtype).removeprefix("torch.") in page.text


def test_a_mesh_numbers_its_ranks_row_major_and_elides_the_middle():
    assert Page(MESH).row("dp=1") == "dp=123"
    page = Page(HUGE)
    assert page.row("dp=511") == "dp=511" + "".join(map(str, range(4088, 4096)))
    assert "4,096 ranks" in page.text and len(page.html) < 20_000
    assert "b=167a=1" in Page(CUBE).text


def draw_on_one_rank():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    x = sl.from_local(torch.full((mesh.rank // 2 + 1,), 7 + mesh.rank), "<dp: V, tp: P>", mesh)
    with counting() as calls:
        drawn = ([tile["text"] for tile in Page(x).tiles], Page(mesh).text, x.diagram()) if mesh.rank == 3 else None
    return drawn, len(calls)


def test_one_real_rank_can_draw_alone_and_shows_only_its_own_values(ranks):
    (tiles, mesh, text), calls = ranks.run(draw_on_one_rank)[3]
    assert tiles == ["rank 0", "rank 1", "rank 2", "rank 310 10"] and calls == 0
    assert "this is rank 3" in mesh and "drawn with this rank's shape" in text
