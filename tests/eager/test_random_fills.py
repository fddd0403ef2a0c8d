"""Random fills give one whole tensor on any mesh, with one device's distribution, and a rank draws only its tiles."""

import math

import pytest
import torch
from torch import nn

import shardlang as sl
from shardlang.eager import random_fills
from tests.eager.support import on_both, whole

SHAPE = (900, 700)
FILLS = {
    "normal": lambda x: nn.init.normal_(x, 1, 2),
    "uniform": lambda x: nn.init.uniform_(x, -3, 1),
    "kaiming": lambda x: nn.init.kaiming_uniform_(x, a=math.sqrt(5)),
    "xavier": nn.init.xavier_normal_,
    "truncated": lambda x: nn.init.trunc_normal_(x, std=1.0, a=-1, b=2),
    "through data": lambda x: x.data.exponential_(2),
    "through a view": lambda x: x.data.zero_()[100:].bernoulli_(0.3),
    "like": lambda x: x.data.copy_(torch.randn_like(x) + torch.randint_like(x, 3, 7)),
    "generator": lambda x: x.data.normal_(generator=torch.Generator(x.device).manual_seed(5)),
}


def filled(name, type, mesh, seed=3):
    x = nn.Parameter(sl.shard(torch.full(SHAPE, math.nan), type, mesh))
    mesh.manual_seed(seed)
    FILLS[name](x)
    assert x.writes
    return whole(x)


def check_fill(mesh, name):
    torch.manual_seed(mesh.rank)
    got, plain = filled(name, "<a: S(0, blocks=3), b: S(1)>", mesh), torch.empty(SHAPE)
    assert torch.equal(got, filled(name, "<a: I>", mesh))
    assert torch.equal(got, filled(name, "<c: S(1)>", sl.Mesh.simulated({"c": 3}, mesh.device)))
    FILLS[name](plain)
    for ours, theirs in zip(torch.std_mean(got), torch.std_mean(plain)):
        assert abs(ours - theirs) < 0.01 * plain.std()
    assert len(got[100:, :40].unique(dim=0)) > 790


@pytest.mark.parametrize("name", FILLS)
def test_a_fill_is_the_same_on_any_mesh_and_has_one_devices_distribution(ranks, name):
    on_both(ranks, check_fill, name)


def test_each_fill_and_each_seed_draws_anew():
    mesh = sl.Mesh.simulated({"a": 2})
    x = sl.shard(torch.empty(8), "<a: S(0)>", mesh)
    assert not torch.equal(x.normal_().full(), x.normal_().full())
    assert not torch.equal(filled("normal", "<>", mesh, seed=1), filled("normal", "<>", mesh, seed=2))


def test_pieces_draw_their_own_numbers_and_a_pending_sum_draws_once():
    mesh = sl.Mesh.simulated({"a": 2})
    assert not torch.equal(*sl.from_local([torch.empty(8)] * 2, "<a: V>", mesh).normal_().shards)
    assert torch.equal(filled("uniform", "<a: P>", mesh), filled("uniform", "<a: I>", mesh))


@pytest.mark.parametrize("dim", [0, 1])
def test_ranks_together_draw_each_number_once(dim):
    drawn = []
    x = sl.shard(torch.empty(2048, 2048), f"<a: S({dim})>", sl.Mesh.simulated({"a": 4}))
    random_fills.fill(lambda tile, generator: drawn.append(tile.numel()), [x], {})
    assert sum(drawn) == x.numel() and max(drawn) <= random_fills.TILE_ELEMENTS


def test_an_orthogonal_initialiser_is_orthogonal():
    x = nn.Parameter(sl.shard(torch.empty(6, 4), "<a: S(0)>", sl.Mesh.simulated({"a": 2})))
    q = whole(nn.init.orthogonal_(x))
    torch.testing.assert_close(q.T @ q, torch.eye(4))
