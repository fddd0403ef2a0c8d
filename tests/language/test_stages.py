"""The placement `At(k)`: its text, its shards, the ops on it, and its moves to and from every other placement."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import shardlang as sl
from tests.reference import agrees, kinds, randn

PLACEMENTS = ["I", "R", "P", "S(0)", "At(0)", "At(1)", "At(1, stage=3)"]


@pytest.mark.parametrize(
    "text", ["<pp: At(1)>", "pp:at( 1 )", "{pp: AT(+1,),}", "<pp: At(1, stage=1)>", "<pp\uff1aAt\uff081\uff09>"]
)
def test_a_stage_is_read_as_people_type_it(text):
    assert str(sl.Type(text)) == "<pp: At(1)>" and sl.Type(text) != sl.Type("<pp: At(0)>")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<pp: At>", "Expected a rank after At"),
        ("<pp: At(-1)>", "a rank from 0"),
        ("<pp: At(last)>", "Expected a rank"),
        ("<pp: At(1, 3)>", "Expected 'stage='"),
        ("<pp: At(2)>", r"(?s)has only 2 ranks.*At\(0, stage=2\)"),
        ("<pp: At(1, stage=2)>", r"(?s)stages go round.*At\(0, stage=2\)"),
    ],
)
def test_a_bad_stage_is_refused(text, words):
    with pytest.raises(sl.ShardTypeError, match=words):
        sl.shard(torch.ones(2), text, sl.Mesh.simulated({"pp": 2}))


def test_only_one_rank_along_the_axis_holds_the_value():
    mesh = sl.Mesh.simulated({"pp": 3, "tp": 2})
    x, scalar = sl.shard([torch.ones(4, 2), torch.tensor(3.0)], ["<pp: At(1), tp: S(0)>", "<pp: At(2)>"], mesh)
    assert [shard.numel() for shard in x.shards] == [0, 0, 4, 4, 0, 0] and x.shape == (4, 2)
    assert "[0:2, :]  rank 2" in x.diagram() and "held only at pp=1" in x._repr_html_()
    with pytest.raises(sl.ShardTypeError, match="never communicates"):
        scalar.item()
    assert scalar.full().item() == 3 and x.sum().item() == 8 and (x * scalar).type["pp"] == scalar.type["pp"]


def check_moves(mesh):
    mesh = getattr(sl.Mesh, mesh.backend.kind)({"pp": 2, "tp": 2})
    for source, target in itertools.product(PLACEMENTS, repeat=2):
        if "At" in source + target:
            pair = (randn(3, 5), f"<pp: {source}, tp: S(1)>")
            agrees(lambda x, target=target: sl.reshard(x, f"<pp: {target}, tp: I>").sin(), mesh, pair)
    agrees(lambda x: sl.reshard(x, "<pp: At(0)>").sin(), mesh, (randn(), "<pp: At(1)>"))


def test_a_value_moves_between_a_stage_and_any_placement(on_four):
    on_four(check_moves)


def test_an_op_runs_at_the_latest_stage_among_its_operands():
    mesh, pairs = sl.Mesh.simulated({"pp": 3}), [(randn(4, 4, seed=k), f"<pp: At({k})>") for k in (0, 2)]
    result, plan = agrees(lambda a, b: (a.sin() @ b) + torch.arange(4), mesh, *pairs)
    assert result.type == sl.Type("<pp: At(2)>") and kinds(plan, "forward") == kinds(plan, "backward") == ["send"]
    assert [c.bytes for c in plan.collectives] == [128, 128] and "At(0)> to <pp: At(2)>" in plan.collectives[0].reason
    with pytest.raises(sl.ShardTypeError, match=r"sl.reshard\(\.\.\., \"<pp: At\(2\)>\"\)"):
        agrees(lambda a, b: a @ b, mesh, *pairs, collectives="explicit")


def test_pieces_do_not_mix_with_a_stage():
    mesh = sl.Mesh.simulated({"pp": 2})
    with pytest.raises(sl.ShardTypeError, match=r"mixes <pp: V> with <pp: At\(1\)>"):
        sl.from_local([torch.ones(2)] * 2, "<pp: V>", mesh) + sl.shard(torch.ones(2), "<pp: At(1)>", mesh)


def test_local_tensors_become_a_value_of_a_stage():
    mesh, pieces = sl.Mesh.simulated({"pp": 2}), [torch.empty(0), torch.arange(6.0).view(2, 3)]
    assert sl.from_local(pieces, "<pp: At(1)>", mesh, shape=(2, 3)).full().equal(pieces[1])
    with pytest.raises(sl.ShardTypeError, match="needs the shape"):
        sl.from_local(pieces, "<pp: At(1)>", mesh)
    with pytest.raises(sl.ShardTypeError, match="Rank 0 gives a piece of shape"):
        sl.from_local(pieces, "<pp: At(0)>", mesh, shape=(2, 3))


def export():
    mesh = sl.Mesh.distributed({"pp": 2, "tp": 2})
    x = sl.shard(whole := randn(4, 2), "<pp: At(1), tp: S(0)>", mesh)
    exported = sl.to_dtensor(x)
    assert exported.placements == (Replicate(), Shard(0)) and exported.full_tensor().equal(whole)
    exported.square().sum().backward()
    torch.testing.assert_close(x.grad.full(), 2 * whole.detach())
    with pytest.raises(sl.ShardTypeError, match="has no placement"):
        sl.to_placements(x.type, mesh.device_mesh)


def test_exporting_a_dtensor_broadcasts_the_value(ranks):
    ranks.run(export)


def test_experts_and_eager_regions_run_at_the_latest_stage():
    def function(x, up, scale):
        choices = x.detach().topk(2).indices
        routed = sl.route(lambda rows, counts, w: sl.grouped_matmul(rows, counts, w) * scale, x, choices, up).sum(1)
        return sl.local(lambda a, b: a * b.sin(), out_like=routed)(routed, x)

    pairs = [
        (randn(6, 4), "<pp: At(0), ep: S(0)>"),
        (randn(4, 4, 4), "<pp: At(1), ep: S(0)>"),
        (randn(1, 4), "<pp: At(0)>"),
    ]
    result, _ = agrees(function, sl.Mesh.simulated({"pp": 2, "ep": 2}), *pairs)
    assert str(result.type["pp"]) == "At(1)"
