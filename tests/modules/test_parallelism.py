"""Unmodified models give one device's loss and gradients under each kind of parallelism, and under mixes of them."""

import collections
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import shardlang as sl
from tests.modules.models import (
    BLOCKS,
    INPUTS,
    TENSOR_PARALLEL,
    agrees,
    assert_same_gradients,
    batch,
    bert,
    build,
    checkpointed,
    gpt2,
    llama,
    phi3,
)
from tests.ranks import counting

MODELS = [llama, gpt2, phi3, bert]
# The mesh, the axes of `fsdp`, and whether the sequence is split over `tp` between the blocks.
KINDS = {
    "data": ({"dp": 2}, None, False),
    "fully sharded": ({"dp": 3}, "dp", False),
    "hybrid": ({"replica": 2, "dp": 2}, "dp", False),
    "tensor": ({"tp": 2}, None, False),
    "sequence": ({"tp": 2}, None, True),
    "context": ({"cp": 3}, None, False),
    "all at once": ({"dp": 2, "cp": 2, "tp": 2}, ("dp", "cp"), True),
}


def types_for(make, sequence_parallel):
    return TENSOR_PARALLEL[make] | ({BLOCKS[make]: "<tp: S(1)> -> <tp: S(1)>"} if sequence_parallel else {})


def kinds_on(plan, axis, phase):
    return collections.Counter(c.kind for c in plan.collectives if axis in c.axes and c.phase == phase)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", MODELS)
def test_a_model_matches_one_device(make, kind):
    shape, fsdp, sequence_parallel = KINDS[kind]
    inputs = dict.fromkeys(INPUTS, "<replica: S(0), dp: S(0), cp: S(1)>")
    agrees(build(make), sl.Mesh.simulated(shape), types_for(make, sequence_parallel), inputs=inputs, fsdp=fsdp)


@pytest.mark.parametrize("make", MODELS)
def test_eager_attention_and_a_batch_with_no_mask_match_one_device(make):
    model = build(make, attn_implementation="eager")
    ids = batch(model)["input_ids"]
    mesh = sl.Mesh.simulated({"cp": 2, "tp": 2})
    agrees(model, mesh, TENSOR_PARALLEL[make], {"input_ids": ids, "labels": ids})


@pytest.mark.parametrize("make", MODELS)
def test_gradient_checkpointing_matches_one_device_and_recomputes(make):
    model, mesh = build(make), sl.Mesh.simulated({"dp": 2, "tp": 2})
    plain = agrees(model, mesh, TENSOR_PARALLEL[make], fsdp="dp")
    plan = agrees(checkpointed(model, reentrant=make is gpt2), mesh, TENSOR_PARALLEL[make], fsdp="dp")
    assert kinds_on(plan, "tp", "backward").total() > kinds_on(plain, "tp", "backward").total()


@pytest.mark.parametrize("make", MODELS)
def test_autocast_is_as_near_to_full_precision_as_on_one_device(make):
    exact = build(make, torch.float32)
    one, arguments = copy.deepcopy(exact), batch(exact)
    mesh = sl.Mesh.simulated({"dp": 2, "tp": 2})
    sharded = sl.shard_module(exact, TENSOR_PARALLEL[make], INPUTS, "dp", mesh, reduce_dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        expected, result = one(**arguments), sharded(**arguments)
        assert sharded.plan(**arguments).fallbacks == []
    assert (result.logits.dtype, result.loss.dtype) == (torch.bfloat16, expected.loss.dtype)
    assert result.loss.item() == pytest.approx(expected.loss.item(), rel=2**-7)
    for loss in (exact(**arguments).loss, expected.loss, result.loss):
        loss.backward()
    for (name, truth), theirs in zip(exact.named_parameters(), one.parameters()):
        error, their_error = ((g - truth.grad).norm() for g in (sharded.params[name].grad.full(), theirs.grad))
        assert error <= 3 * their_error + 1e-3, name


@pytest.mark.parametrize("make", MODELS)
def test_whole_random_numbers_give_one_devices_dropout(make):
    model, mesh = build(make, attn_implementation="eager"), sl.Mesh.simulated({"dp": 2, "tp": 2})
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.2
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0.2
    mesh.manual_seed(5)
    torch.manual_seed(5)
    agrees(model, mesh, TENSOR_PARALLEL[make], rng="whole")


@pytest.mark.parametrize("make", MODELS)
def test_tensor_parallelism_takes_two_all_reduces_a_layer_and_gathers_nothing(make):
    plan = agrees(build(make), sl.Mesh.simulated({"tp": 2}), TENSOR_PARALLEL[make])
    activations = [c for c in plan.collectives if c.phase == "forward" and "cross_entropy" not in c.reason]
    assert [c.kind for c in activations] == ["all_reduce"] * (1 + 2 * 2)
    assert set(kinds_on(plan, "tp", "backward")) == {"all_reduce"}


@pytest.mark.parametrize("make", MODELS)
def test_data_parallelism_moves_no_mask(make):
    plan = agrees(build(make), sl.Mesh.simulated({"dp": 2}), {})
    assert all("cross_entropy" in c.reason for c in plan.collectives if c.phase == "forward")


def test_sequence_parallelism_gathers_and_scatters_around_each_block():
    plan = agrees(build(llama), sl.Mesh.simulated({"tp": 2}), types_for(llama, True))
    kinds = [c.kind for c in plan.collectives if c.phase == "forward" and "cross_entropy" not in c.reason]
    assert kinds == ["reduce_scatter", "all_gather"] * (1 + 2 * 2)


@pytest.mark.parametrize("make", MODELS)
def test_heads_that_the_axis_does_not_divide_are_right_and_the_plan_says_what_they_cost(make):
    plan = agrees(build(make), sl.Mesh.simulated({"tp": 3}), TENSOR_PARALLEL[make])
    extra = [c for c in plan.collectives if c.phase == "forward" and c.kind != "all_reduce"]
    assert any(c.bytes > 0 and c.source.startswith("modeling_") and "view" in c.reason for c in extra)
    assert extra[0].source in str(plan)


def test_fully_sharded_weights_are_stored_split_and_their_gradients_scattered():
    model, mesh = build(llama), sl.Mesh.simulated({"dp": 2, "tp": 2})
    sharded = sl.shard_module(model, TENSOR_PARALLEL[llama], INPUTS, "dp", mesh)
    assert sharded.params["model.layers.0.self_attn.q_proj.weight"].type == sl.Type("<tp: S(0), dp: S(0)>")
    assert sharded.params["model.layers.0.self_attn.o_proj.weight"].type == sl.Type("<tp: S(1), dp: S(0)>")
    assert sharded.params["model.norm.weight"].type == sl.Type("<tp: I, dp: S(0)>")
    backward = kinds_on(sharded.plan(**batch(model)), "dp", "backward")
    assert backward["reduce_scatter"] and not backward["all_reduce"]


def test_each_rank_may_bring_a_batch_of_its_own_length():
    model, mesh = build(llama), sl.Mesh.simulated({"dp": 2, "tp": 2})
    sharded = sl.shard_module(model, TENSOR_PARALLEL[llama], dict.fromkeys(INPUTS, "<dp: V>"), "dp", mesh)
    parts = [batch(model, 2, 6, seed=1), batch(model, 3, 9, seed=2)]
    pieces = {key: sl.from_local([parts[rank // 2][key] for rank in range(4)], "<dp: V>", mesh) for key in INPUTS}
    loss, expected = sharded(**pieces).loss, [model(**part).loss for part in parts]
    torch.testing.assert_close(loss.shards[::2], expected)
    loss.backward()
    sum(expected).backward()
    assert_same_gradients(sharded, model, 2e-6)


def convolutional():
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *stage(3, 6), nn.MaxPool2d(2), *stage(6, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 4)
    )


@pytest.mark.parametrize("inside", [False, True], ids=["called directly", "called in a shard_fn"])
@pytest.mark.parametrize(
    ("shape", "fsdp"), [({"dp": 3}, None), ({"dp": 2}, "dp"), ({"tp": 2}, None), ({"dp": 2, "tp": 2}, "dp")]
)
def test_batch_norm_uses_and_keeps_the_statistics_of_the_whole_batch(shape, fsdp, inside):
    model, mesh = build(convolutional), sl.Mesh.simulated(shape)
    types = {"[01].weight": "<tp: S(0)>", "[01].bias": "<tp: S(0)>", "1.running_*": "<tp: S(0)>"}
    sharded = sl.shard_module(model, types | {"4.weight": "<tp: S(1)>"}, {"input": "<dp: S(0)>"}, fsdp, mesh)
    head, both = sl.shard_fn(F.cross_entropy), sl.shard_fn(lambda x, y: F.cross_entropy(sharded(x), y))
    for training in (True, True, False):
        images, labels = torch.randn(5, 3, 6, 6, dtype=torch.float64), torch.randint(4, (5,))
        model.train(training)
        with mesh:
            loss = both(images, labels) if inside else head(sharded(images), labels)
        expected = F.cross_entropy(model(images), labels)
        torch.testing.assert_close(loss.full(), expected)
        loss.backward()
        expected.backward()
        assert sharded.plan(images).fallbacks == []
        assert_same_gradients(sharded, model, 1e-10)
        torch.testing.assert_close(sharded.full_state_dict(), model.state_dict())


def on_real_ranks(make, shape, fsdp):
    mesh, model = sl.Mesh.distributed(shape, check_ranks=True), checkpointed(build(make))
    agrees(model, mesh, types_for(make, True), fsdp=fsdp)
    sharded = sl.shard_module(model, types_for(make, True), INPUTS, fsdp, sl.Mesh.distributed(shape))
    with counting() as calls:
        sharded(**batch(model)).loss.backward()
    return [call.kind for call in calls], [c.kind for c in sharded.plan(**batch(model)).collectives]


@pytest.mark.parametrize(
    ("make", "shape", "fsdp"),
    [
        (llama, {"dp": 2, "tp": 2}, "dp"),
        (gpt2, {"cp": 2, "tp": 2}, "cp"),
        (phi3, {"tp": 4}, None),
        (bert, {"dp": 2, "cp": 2}, ("dp", "cp")),
    ],
)
def test_real_ranks_match_one_device_and_run_the_collectives_of_the_plan(ranks, make, shape, fsdp):
    for ran, planned in ranks.run(on_real_ranks, make, shape, fsdp):
        assert sorted(ran) == sorted(planned)


def with_dtensors():
    mesh, model = sl.Mesh.distributed({"dp": 4}), build(convolutional)
    sharded, images = sl.shard_module(model, {}, fsdp="dp", mesh=mesh), torch.randn(6, 3, 6, 6, dtype=torch.float64)
    result = sharded(distribute_tensor(images, mesh.device_mesh, [Shard(0)])).full_tensor()
    expected = model(images)
    torch.testing.assert_close(result, expected)
    for scores in (result, expected):
        scores.square().sum().backward()
    assert_same_gradients(sharded, model, 1e-10)
    torch.testing.assert_close(sharded.full_state_dict(), model.state_dict())


def test_batch_norm_on_real_ranks_takes_and_gives_dtensors(ranks):
    ranks.run(with_dtensors)


def with_own_rows():
    mesh, model = sl.Mesh.distributed({"dp": 4}), build(llama)
    whole, sharded = batch(model), sl.shard_module(model, {}, INPUTS, "dp", mesh)
    own = {key: sl.from_local(rows.chunk(4)[dist.get_rank()], "<dp: S(0)>", mesh) for key, rows in whole.items()}
    sharded(**own).loss.backward()
    model(**whole).loss.backward()
    assert_same_gradients(sharded, model, 2e-6)


def test_each_process_may_load_only_its_own_rows(ranks):
    ranks.run(with_own_rows)
