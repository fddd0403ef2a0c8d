"""The strategies give valid meshes, types and values, and reach the awkward ones."""

import sys

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang.testing import check, meshes, sharded, types

MESH = sl.Mesh.simulated({"dp": 2, "tp": 3})
FIRST_FOUND = settings(max_examples=500, phases=[Phase.generate])


@settings(max_examples=30)
@given(meshes(["a", "b"], max_size=3, max_ranks=4))
def test_meshes_keep_to_their_axes_and_limits(mesh):
    assert set(mesh.shape) <= {"a", "b"} and max(mesh.shape.values()) <= 3 and mesh.size <= 4


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [
        (meshes(), lambda mesh: len(mesh.shape) == 3 and 1 in mesh.shape.values()),
        (types(MESH, 2), lambda type: str(type) == "<tp: S(1), dp: S(1)>"),
        (types(MESH, 0), lambda type: type == sl.Type("<dp: P, tp: R>")),
        (types(MESH, 1, kinds="IV"), lambda type: "V" in str(type)),
        (types(MESH, [6]), lambda type: "blocks" in str(type)),
        (sharded(MESH, [2, 2]), lambda x: any(not shard.numel() for shard in x.shards)),
    ],
)
def test_the_awkward_cases_are_drawn(strategy, wanted):
    assert wanted(find(strategy, wanted, settings=FIRST_FOUND))


@settings(max_examples=40)
@given(st.data(), meshes(), st.lists(st.integers(0, 6), max_size=3))
def test_every_drawn_type_places_each_axis_and_fits_the_shape(data, mesh, shape):
    type, whole = data.draw(types(mesh, shape)), torch.randn(shape)
    x = sl.shard(whole, type, mesh)
    assert set(type) == set(mesh.shape) and x.type == type and torch.equal(x.full(), whole)


@settings(max_examples=20)
@given(st.data(), meshes())
def test_drawn_values_go_straight_into_check(data, mesh):
    x = data.draw(sharded(mesh, (5, 4)))
    assert x.shape == (5, 4) and x.requires_grad and x.dtype == torch.float64
    check(sl.shard_fn(lambda x: x.softmax(0)), x)


@settings(max_examples=5)
@given(sharded(MESH, [20], "<dp: V, tp: P>", dtype=torch.int64))
def test_pieces_and_terms_differ_between_ranks(x):
    assert len({tuple(shard.tolist()) for shard in x.shards}) == 6 and not x.requires_grad


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: meshes([]), "at least one axis"),
        (lambda: meshes(["dp", "DP"]), "repeat a name"),
        (lambda: types(MESH, 2, kinds="X"), "letters of"),
        (lambda: types(MESH, 0, kinds="S"), "0 dimensions"),
        (lambda: types(MESH, -1), "negative"),
        (lambda: types({"dp": 2}, 2), "Expected a Mesh"),
        (lambda: sharded(MESH, [2], "<dp: S(3)>"), "no dimension 3"),
        (lambda: sharded(MESH, [2, -1]), "negative"),
        (lambda: sharded(sl.Mesh.abstract({"dp": 2}), [2]), "holds no data"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_drawn(make, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        make()


def test_without_hypothesis_a_strategy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match=r"shardlang\[testing\]"):
        meshes()
