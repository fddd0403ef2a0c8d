"""`sl.accumulate` over stages gives the losses and the gradients of one device, under every schedule."""

import collections
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl
from tests.pipelines import models
from tests.pipelines.models import SCHEDULES, TENSOR_PARALLEL, assert_same_step, on, pair, stack, tokens

ROWS = {"tokens": "<dp: S(0)>", "labels": "<dp: S(0)>"}
LAYOUTS = {
    "four stages": ({"pp": 4}, {"pipeline": "pp"}),
    "two on each rank, fsdp": ({"pp": 2, "dp": 2}, {"pipeline": {"pp": 4}, "fsdp": "dp", "inputs": ROWS}),
    "replicas, checkpoints": ({"dp": 2, "pp": 2}, {"pipeline": "pp", "inputs": ROWS, "remat": {"blocks.*": "full"}}),
    "uneven, tensor parallel": (
        {"pp": 2, "tp": 2},
        {"pipeline": {"pp": ["blocks.4"]}, "types": TENSOR_PARALLEL, "remat": {"blocks.[01]": "selective"}},
    ),
}


def own_loss(model, batch):
    return model(batch, batch.roll(1, 1))


def check_schedules(mesh, layout):
    shape, options = LAYOUTS[layout]
    reference, model = pair(stack(), on(mesh, shape), **options)
    for schedule in SCHEDULES:
        # Lengths differ within a step and between steps, and one step has fewer microbatches than stages.
        assert_same_step(model, reference, own_loss, tokens((4, 6), (4, 3), (4, 7), (4, 6), (4, 5)), schedule)
    assert_same_step(model, reference, own_loss, tokens((3, 9)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_schedule_gives_the_step_of_one_device(on_four, layout):
    on_four(check_schedules, layout)


def check_loss_outside(mesh):
    reference, model = pair(stack(), on(mesh, {"pp": 2, "dp": 2}), pipeline="pp", inputs={"tokens": "<dp: S(0)>"})
    kept = {model: [], reference: []}

    def loss(model, batch):
        logits = model(batch)[:, :-1].float().double()
        total = F.cross_entropy(logits.transpose(1, 2), batch[:, 1:])
        kept[model].append((total.detach(), logits.argmax(-1)))
        total = total + 0.01 * model.blocks[0].up.weight.square().sum() * logits.mean()
        total /= len(kept[model])
        return total

    assert_same_step(model, reference, loss, tokens((4, 5), (4, 5), (2, 6)), tolerance=1e-6)
    for (total, guesses), (expected, right) in zip(kept[model], kept[reference], strict=True):
        assert total.item() == pytest.approx(expected.item()) and guesses.full().equal(right)


def test_the_function_may_compute_its_loss_outside_the_module_and_keep_results(on_four):
    on_four(check_loss_outside)


def test_a_result_may_go_through_the_model_again():
    reference, model = pair(stack(2), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    assert_same_step(
        model, reference, lambda model, x: model(model(x).argmax(-1), x) + model(x, x), tokens((2, 4), (2, 4))
    )


def check_own_batches(mesh):
    mesh = on(mesh, {"dp": 2, "pp": 2})
    reference, model = pair(stack(), mesh, pipeline="pp", fsdp="dp", inputs={"tokens": "<dp: V>"})
    batches = [
        [x.to(mesh.device) for x in tokens((2, 5), (3, 4), (1, 6))],
        [x.to(mesh.device) for x in tokens((1, 3), (3, 4), (2, 7))],
    ]
    own = mesh.backend.coords[0]["dp"]

    def loss(model, batch):
        return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten()) * 0.5

    found = sl.accumulate(lambda batch: loss(model, batch))(batches[own])
    expected = [models.one_device(lambda batch: loss(reference, batch), each) for each in batches]
    torch.testing.assert_close(found, expected[own])
    models.assert_same_gradients(model, reference)


def test_each_data_rank_may_have_batches_of_its_own(ranks):
    ranks.run(models.on_ranks, check_own_batches)


def check_bytes(mesh):
    reference, model = pair(stack(), on(mesh, {"pp": 2, "dp": 2}), pipeline="pp", fsdp="dp", inputs=ROWS)

    def large(count):
        ran = assert_same_step(model, reference, own_loss, tokens(*[(2, 4)] * count))
        return collections.Counter(
            (c.kind, c.axes, c.bytes) for c in ran if c.bytes > 64 and "hands to" not in c.reason
        )

    assert large(2) == large(6) and {kind for kind, _, _ in large(2)} == {"all_gather", "reduce_scatter", "send"}


def test_weights_and_their_gradients_travel_once_in_a_step(on_four):
    on_four(check_bytes)


def check_buffers(mesh):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
    options = {"pipeline": {"pp": ["2", "4", "6"]}, "inputs": {"input": "<dp: S(0)>"}}
    reference, model = pair(nn.Sequential(*layers).double(), on(mesh, {"pp": 2, "dp": 2}), **options)
    for schedule in ("gpipe", "zero-bubble"):
        batches = list(torch.randn(3, 6, 4, dtype=torch.float64))
        assert_same_step(model, reference, lambda model, x: model(x).pow(3).mean(), batches, schedule)
        torch.testing.assert_close([b.full() for b in model.buffers()], list(reference.buffers()))


def test_running_statistics_are_updated_in_the_order_of_the_microbatches(on_four):
    on_four(check_buffers)


@sl.shard_fn
def three_stages(x: "<pp: I>", a: "<pp: At(0)>", b: "<pp: At(1)>", c: "<pp: At(3)>", scale: "<pp: I>") -> "<pp: I>":
    first = (x @ a).tanh() * scale
    return ((first @ b).tanh() @ c * scale + first).square().mean()


def check_function(mesh):
    mesh = on(mesh, {"pp": 4})
    torch.manual_seed(0)
    wholes = [torch.randn(4, 4, dtype=torch.float64, device="cpu").to(mesh.device).requires_grad_() for _ in range(5)]
    for schedule in ("1f1b", "zero-bubble"):
        given = sl.shard(wholes, ["<>", "<pp: At(0)>", "<pp: At(1)>", "<pp: At(3)>", "<>"], mesh)
        steps = [lambda k, x=x: three_stages(x[0].sin() * k, *x[1:]) for x in (given, wholes)]
        found = sl.accumulate(steps[0], schedule)([1.0, 2.0, 3.0])
        torch.testing.assert_close(found, models.one_device(steps[1], [1.0, 2.0, 3.0]))
        torch.testing.assert_close([x.grad.full() for x in given], [x.grad for x in wholes])
        for x in wholes:
            x.grad = None


def test_a_function_with_stages_in_its_signature_is_a_pipeline(on_four):
    on_four(check_function)


def test_frozen_and_unused_weights_get_no_gradient():
    whole = stack()
    whole.unused = nn.Linear(2, 2).double()
    for frozen in (whole.embed, *whole.blocks[:3]):
        frozen.requires_grad_(False)
    reference, model = pair(whole, sl.Mesh.simulated({"pp": 3, "dp": 2}), pipeline="pp", fsdp="dp", inputs=ROWS)
    for schedule in SCHEDULES:
        assert_same_step(model, reference, own_loss, tokens((2, 4), (2, 4)), schedule)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64, dtype=torch.float64))

    def forward(self, x):
        return F.dropout(x * self.weight, 0.5)


def dropped(mesh, schedule):
    mesh = on(mesh, {"pp": 4})
    mesh.manual_seed(3)
    model = sl.parallelize(nn.Sequential(*(Noisy() for _ in range(4))), mesh=mesh, pipeline="pp")
    x = torch.ones(64, 64, dtype=torch.float64)
    if schedule is None:
        return [model(x).count_nonzero().item() for _ in range(3)]
    return [each.item() / 16 for each in sl.accumulate(lambda x: model(x).sum(), schedule)([x] * 3)]


@pytest.mark.cpu_only("a GPU draws other numbers")
def test_each_stage_and_microbatch_draws_its_own_numbers_alike_on_both_backends(ranks):
    for schedule in (None, "1f1b"):
        kept = dropped(sl.Mesh.simulated({"pp": 4}), schedule)
        # Four independent masks keep one element in 16, and equal ones would keep half.
        assert len(set(kept)) == 3 and all(190 < count < 330 for count in kept)
        assert ranks.run(models.on_ranks, dropped, schedule and "gpipe") == [kept] * 4


def test_whole_draws_are_those_of_one_device():
    mesh = sl.Mesh.simulated({"pp": 2})
    reference, model = pair(nn.Sequential(Noisy(), Noisy()), mesh, pipeline="pp", rng="whole")
    mesh.manual_seed(5), torch.manual_seed(5)
    batches = list(torch.ones(2, 3, 64, dtype=torch.float64))
    found = sl.accumulate(lambda x: model(x).sum())(batches)
    torch.manual_seed(5)
    torch.testing.assert_close(found, models.one_device(lambda x: reference(x).sum(), batches))
    models.assert_same_gradients(model, reference)


def test_a_loader_may_reuse_its_buffer():
    reference, model = pair(stack(), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    room = torch.zeros(2, 4, dtype=torch.int64)
    assert_same_step(model, reference, lambda model, batch: own_loss(model, room.copy_(batch)), tokens(*[(2, 4)] * 3))


def test_new_lengths_and_scales_need_no_new_programs(monkeypatch):
    reference, model = pair(stack(), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    assert_same_step(model, reference, lambda m, b: own_loss(m, b) / 7, tokens((2, 4), (2, 5), (2, 6)))
    monkeypatch.setattr("shardlang.pipelines.programs.cut", None)
    assert_same_step(model, reference, lambda m, b: own_loss(m, b) / 9, tokens((2, 11), (2, 8), (2, 13)))


def test_half_precision_terms_are_added_in_float32():
    mesh, ones = sl.Mesh.simulated({"pp": 2}), torch.ones(1, 1)
    layers = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model = sl.parallelize(
        layers.apply(lambda m: m is layers or nn.init.ones_(m.weight)),
        mesh=mesh,
        pipeline="pp",
        param_dtype=torch.bfloat16,
    )
    for schedule in ("1f1b", "zero-bubble"):
        model.zero_grad()
        # In bfloat16, 256 + 1 is 256.
        sl.accumulate(lambda x: model(x).sum(), schedule)([256 * ones, *[ones] * 8])
        assert [p.grad.full().item() for p in model.parameters()] == [264, 264]


def test_compiled_stages_give_the_same_step():
    reference, model = pair(stack(2), sl.Mesh.simulated({"pp": 2}), pipeline="pp", compile=True)
    assert_same_step(model, reference, own_loss, tokens((2, 4), (2, 4)), "zero-bubble")


def test_a_print_runs_once_for_each_microbatch_at_any_stage(capsys):
    _, model = pair(stack(), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    model.head.register_forward_hook(lambda module, args, logits: sl.debug.print("logits {}", logits.shape))
    model.head.register_forward_hook(lambda module, args, logits: sl.debug.print("most {}", logits.max()))
    sl.accumulate(lambda batch: own_loss(model, batch))(tokens((2, 4), (2, 4)))
    assert sorted(line.split()[0] for line in capsys.readouterr().out.splitlines()) == ["logits"] * 2 + ["most"] * 2


def fail_on_one_stage(mesh):
    mesh = sl.Mesh.distributed({"pp": 4}, timeout=models.SHORT_TIMEOUT)
    _, model = pair(stack(), mesh, pipeline="pp")
    good = tokens((2, 4))[0]
    step, start = sl.accumulate(lambda labels: model(good, labels)), time.monotonic()
    # Only the last stage reads the labels.
    with pytest.raises((IndexError, RuntimeError)) as caught:
        step([good, good, good + 1000, good, good])
    return caught.type, time.monotonic() - start


@pytest.mark.cpu_only("an index out of range is a device-side assertion")
def test_a_stage_that_raises_ends_the_others_within_the_time_out(ranks):
    kinds, seconds = zip(*ranks.run(models.on_ranks, fail_on_one_stage, timeout=60))
    ranks.close()
    assert kinds[3] is IndexError and IndexError not in kinds[:3] and max(seconds) < 30


def give_each_stage_its_own(mesh, what):
    mesh = on(mesh, {"pp": 4})
    _, model = pair(stack(), mesh, pipeline="pp")
    batches = tokens(*[(2, 4 + mesh.rank * (what == "shapes"))] * (2 + mesh.rank * (what == "counts")))
    with pytest.raises(sl.ShardTypeError) as caught:
        sl.accumulate(lambda batch: own_loss(model, batch))([b.roll(mesh.rank) for b in batches])
    return str(caught.value)


@pytest.mark.parametrize(
    ("what", "words"), [("values", "tokens"), ("shapes", "is taken as whole along 'pp'"), ("counts", "2 microbatches")]
)
def test_stages_that_are_given_different_batches_are_refused(ranks, what, words):
    """Values are compared in the first step of new ranks, and then ever more rarely."""
    ranks.close()
    assert all(words in message for message in ranks.run(models.on_ranks, give_each_stage_its_own, what))
