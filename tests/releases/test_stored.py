"""What users stored with release 0.1.0 opens whole: checkpoints, pickled values and type strings."""

import itertools
import json
import pathlib
import pickle

import pytest
import torch

import shardlang as sl
from tests.releases.v1.write import SAVED_AT, SEED, SHAPE, Net, make_optimizer, numbers, seeded_mesh, shard_net, train

V1 = pathlib.Path(__file__).parent / "v1"
STORED = V1 / "stored"
LAST_STEP = 4


def load(name):
    path = STORED / name
    return torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-12)


def meaning(type):
    return [[axis, p.kind, *([p.dim, list(p.blocks)] if p.kind == "S" else [])] for axis, p in type.items()]


def trained_on_one_device(steps):
    model = Net()
    optimizer = make_optimizer(model)
    torch.manual_seed(SEED)
    train(model, optimizer, range(steps))
    return model, optimizer


def resume(name, mesh, rng):
    """The weights after the remaining steps. The optimiser's settings and the seed must come from the checkpoint."""
    model = shard_net(mesh, rng)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, range(model.load_checkpoint(STORED / name, optimizer)["step"], LAST_STEP))
    return model.full_state_dict()


def resume_on_real_ranks():
    return resume("checkpoint_whole", sl.Mesh.distributed(SHAPE), "whole")


@pytest.mark.parametrize("shape", [SHAPE, {"dp": 3}], ids=["same mesh", "other mesh"])
def test_a_checkpoint_resumes_as_one_device_trains(shape):
    resumed = resume("checkpoint_whole", sl.Mesh.simulated(shape), "whole")
    assert_close(resumed, trained_on_one_device(LAST_STEP)[0].state_dict())


@pytest.mark.cpu_only("it compares with the random numbers of the CPU")
def test_a_checkpoint_resumes_on_real_ranks(ranks):
    assert_close(ranks.run(resume_on_real_ranks), [trained_on_one_device(LAST_STEP)[0].state_dict()] * 4)


def test_a_checkpoint_continues_each_ranks_own_random_stream():
    uninterrupted = shard_net(seeded_mesh(), "local")
    train(uninterrupted, make_optimizer(uninterrupted), range(LAST_STEP))
    assert_close(resume("checkpoint_local", sl.Mesh.simulated(SHAPE), "local"), uninterrupted.full_state_dict())


def test_a_checkpoint_returns_its_extra_state():
    extra = shard_net(sl.Mesh.simulated(SHAPE), "whole").load_checkpoint(STORED / "checkpoint_whole")
    assert_equal(extra["loader"].pop("order"), torch.tensor([2, 0, 1]))
    assert_equal(extra.pop("scale").full(), numbers(3))
    assert extra == {"step": SAVED_AT, "loader": {"name": "données"}, "type": sl.Type("<tp: S(0, blocks=2)>")}


def test_a_modules_saved_parameters_are_one_devices():
    params, plain = load("training.pt")["params"], trained_on_one_device(SAVED_AT)[0]
    assert_close({name: value.full() for name, value in params.items()}, dict(plain.named_parameters()))


@pytest.mark.parametrize("random_state", ["state dict", "pickled mesh"])
def test_state_dicts_from_torch_save_resume_as_one_device_trains(random_state):
    saved = load("training.pt")
    model = shard_net(saved["mesh"] if random_state == "pickled mesh" else sl.Mesh.simulated(SHAPE), "whole")
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(saved["full"])
    optimizer.load_state_dict(saved["optimizer"])
    if random_state == "state dict":
        model.load_random_state_dict(saved["random"])
    train(model, optimizer, range(SAVED_AT, LAST_STEP))
    assert_close(model.full_state_dict(), trained_on_one_device(LAST_STEP)[0].state_dict())


def per_rank(shard):
    return [shard(dp, tp) for dp, tp in itertools.product(range(2), range(2))]


VALUES = {
    # name: the type, the whole value, and each rank's shard
    "split": (
        "<dp: S(0), tp: S(1)>",
        numbers(5, 3).float(),
        per_rank(lambda dp, tp: numbers(5, 3).float().chunk(2, 0)[dp].chunk(2, 1)[tp]),
    ),
    "nested": (
        "<tp: S(0), dp: S(0)>",
        numbers(5).long(),
        per_rank(lambda dp, tp: numbers(5).long().chunk(2)[tp].chunk(2)[dp]),
    ),
    "blocks": (
        "<dp: R, tp: S(1, blocks=(2, 1, 1))>",
        numbers(2, 8).bfloat16(),
        per_rank(lambda dp, tp: numbers(2, 8).bfloat16()[:, [[0, 1, 4, 6], [2, 3, 5, 7]][tp]]),
    ),
    "partial": ("<dp: I, tp: P>", 2 * numbers(3), per_rank(lambda dp, tp: numbers(3) * (3, -1)[tp])),
    "ragged": ("<dp: V, tp: I>", None, per_rank(lambda dp, tp: numbers((3, 1)[dp], 2))),
    "scalar": ("<dp: I, tp: I>", torch.tensor(2.5), per_rank(lambda dp, tp: torch.tensor(2.5))),
    "leaf": ("<dp: S(0), tp: R>", numbers(5, 4), per_rank(lambda dp, tp: numbers(5, 4).chunk(2)[dp])),
    "gradient": (
        "<dp: S(0), tp: P>",
        2 * numbers(5, 4),
        per_rank(lambda dp, tp: numbers(5, 4).chunk(2)[dp] * (2, 0)[tp]),
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_saved_value_keeps_its_type_and_shards_and_can_be_computed_on(name):
    value, (type, whole, shards) = load("sharded.pt")[name], VALUES[name]
    assert isinstance(value, sl.Sharded)
    assert (value.type, value.mesh.shape, value.dtype) == (sl.Type(type), SHAPE, shards[0].dtype)
    assert value.requires_grad == (name == "leaf")
    assert_equal(value.shards, shards)
    squared = sl.shard_fn(lambda x: x * x)(value)
    if whole is None:
        assert_equal(squared.shards, [shard * shard for shard in shards])
    else:
        assert value.shape == whole.shape
        assert_equal([value.full(), squared.full()], [whole, whole * whole])


def test_a_saved_leaf_accumulates_onto_its_saved_gradient():
    values = load("sharded.pt")
    leaf = values["leaf"]
    leaf.grad = values["gradient"]
    sl.shard_fn(lambda x: x.sin().sum())(leaf).backward()
    assert_close(leaf.grad.full(), 2 * numbers(5, 4) + numbers(5, 4).cos())


def test_a_saved_value_moves_to_a_new_mesh():
    mesh = sl.Mesh.simulated({"tp": 4})
    moved = sl.reshard(load("sharded.pt")["split"], "<tp: S(0)>", mesh=mesh)
    assert moved.mesh == mesh
    assert_equal(moved.shards, list(numbers(5, 3).float().split([2, 2, 1, 0])))


def test_a_saved_type_keeps_its_axes_and_placements():
    saved, parsed = load("type.pt"), sl.Type("<tp: S(-1, blocks=(4, 1, 1)), dp: V, cp: *>")
    assert meaning(saved) == [["tp", "S", -1, [4, 1, 1]], ["DP", "V"], ["cp", "*"]]
    assert (saved, hash(saved), saved["dp"], sl.Type(str(saved))) == (parsed, hash(parsed), parsed["dp"], parsed)


def test_pickled_placements_equal_parsed_ones():
    assert load("placements.pkl") == list(sl.Type("<a: I, b: R, c: P, d: V, e: S(1, blocks=3), f: *>").values())


@pytest.mark.parametrize(("text", "expected"), json.loads((V1 / "types.json").read_text()))
def test_a_type_string_keeps_its_meaning(text, expected):
    assert meaning(sl.Type(text)) == expected


def test_a_pickled_mesh_runs_collectives():
    mesh = load("mesh.pkl")
    assert (mesh.shape, mesh.size, mesh.rank, mesh.device) == (SHAPE, 4, 0, torch.device("cpu"))
    assert_equal(sl.shard(numbers(5, 3), "<dp: S(0), tp: S(1)>", mesh).full(), numbers(5, 3))


def test_a_pickled_abstract_mesh_and_value_still_plan():
    made = sl.shard(torch.empty(256, 16, device="meta"), "<dp: S(0), tp: S(1)>", load("abstract_mesh.pkl"))
    for value in (made, load("abstract_value.pkl")):
        assert (value.mesh.shape, value.shape, value.shards[0].shape) == ({"dp": 128, "tp": 8}, (256, 16), (2, 2))
        plan = sl.shard_fn(lambda x: x, out_types="<tp: I>").plan(value)
        assert [(c.kind, c.axes, c.bytes) for c in plan.collectives] == [("all_gather", ("tp",), 7 * 2 * 2 * 4)]


def test_a_pickled_error_keeps_its_message():
    error = load("error.pkl")
    assert (type(error), str(error)) == (sl.ShardTypeError, "The cause.\nThe fix.")


def records(collectives):
    return [(c.kind, c.axes, c.phase, c.bytes, c.source, c.reason) for c in collectives]


def test_pickled_collectives_keep_every_field():
    assert records(load("collectives.pkl")) == [
        ("all_reduce", ("tp",), "forward", 3 * 2 * 8, "model.py:3", "result of product(): <tp: P> to <tp: I>"),
        (
            "all_reduce",
            ("dp",),
            "backward",
            2 * 2 * 8,
            "model.py:3",
            "gradient: operand 2 of matmul: <dp: I> to <dp: R>",
        ),
        (
            "all_gather",
            ("tp",),
            "backward",
            2 * 2 * 8,
            "model.py:1",
            "gradient: argument w of product(): <tp: I> to <tp: S(0)>",
        ),
    ]


def test_a_pickled_estimate_keeps_its_parts():
    estimate = load("estimate.pkl")
    assert (estimate.forward, estimate.backward) == (48 / 16, 32 / 8 + 32 / 16)
    assert (estimate, estimate.by_axis) == (9.0, {"dp": 32 / 8, "tp": 80 / 16})


@pytest.mark.parametrize("name", ["plan.pkl", "printed_plan.pkl"])
def test_a_pickled_plan_lists_prints_and_estimates(name):
    plan, reason, size = load(name), "result of gather(): <dp: S(0)> to <dp: R>", 3 * 4 * 8
    assert isinstance(plan, sl.Plan)
    assert records(plan.collectives) == [
        ("all_gather", ("dp",), "forward", size, "model.py:5", reason),
        ("reduce_scatter", ("dp",), "backward", size, "model.py:5", f"gradient: {reason}"),
    ]
    assert (plan.dropped, plan.fallbacks, plan.estimate(size)) == (("cp",), [], 2.0)
    assert plan.peak_bytes >= 3 * size
    assert "all_gather" in plan.code and "reduce_scatter" in str(plan)
