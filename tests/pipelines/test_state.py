"""Microbatches run late and out of order, yet see buffers, hooks and failures as a plain loop does."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl
from shardlang.pipelines import step
from tests.pipelines.models import SCHEDULES, assert_same_gradients, assert_same_step, on, one_device, pair


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()


def rows(count=4):
    return list(torch.randn(count, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1)))


def cubes(model, x):
    return model(x).pow(3).mean()


def two_stages(model, **options):
    return pair(model, sl.Mesh.simulated({"pp": 2}), pipeline="pp", **options)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.5)
        return (x - self.mean) * self.scale


def check_alternating_modes(mesh, schedule):
    reference, model = pair(layers(Centred(), nn.BatchNorm1d(4)), on(mesh, {"pp": 2, "dp": 2}), pipeline="pp")
    batches = [(number % 2 == 0, x) for number, x in enumerate(rows())]
    assert_same_step(model, reference, lambda m, batch: cubes(m.train(batch[0]), batch[1]), batches, schedule)
    torch.testing.assert_close([b.full() for b in model.buffers()], list(reference.buffers()))


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_microbatches_that_only_read_a_buffer_see_the_updates_of_the_others(on_four, schedule):
    on_four(check_alternating_modes, schedule)


@pytest.mark.parametrize(
    ("momentum", "loss"),
    [
        (None, cubes),
        (0.1, lambda model, x: (model(x) - 5 * model[1].running_mean).sum()),
        (0.1, lambda model, x: model[1].running_mean.full().sum() * model(x).sum()),
    ],
)
def test_reading_a_buffer_before_its_update_has_run_is_refused(momentum, loss):
    reference, model = two_stages(layers(nn.BatchNorm1d(4, momentum=momentum)))
    with pytest.raises(sl.ShardTypeError, match="reads a buffer that an earlier call updates"):
        sl.accumulate(lambda x: loss(model, x))(rows())
    torch.testing.assert_close([b.full() for b in model.buffers()], list(reference.buffers()))


def test_an_op_on_a_result_reads_the_updated_buffer():
    reference, model = two_stages(layers(nn.BatchNorm1d(4)))
    assert_same_step(model, reference, lambda m, x: (m(x) - m[1].running_mean).pow(3).sum(), rows())


def check_hooks(mesh, schedule):
    reference, model = pair(
        layers(), on(mesh, {"pp": 2, "dp": 2}), pipeline="pp", fsdp="dp", inputs={"input": "<dp: S(0)>"}
    )
    for each in (reference, model):
        each[1].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    assert_same_step(model, reference, cubes, rows(), schedule)
    assert reference[1].weight.grad.abs().max() > 0.01


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_gradient_hook_gets_each_microbatchs_gradient(on_four, schedule):
    on_four(check_hooks, schedule)


class Fails(torch.autograd.Function):
    pending = False

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if Fails.pending:
            Fails.pending = False
            raise torch.OutOfMemoryError("no memory")
        return gradient


class Failing(nn.Module):
    def forward(self, x):
        return Fails.apply(x)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_step_that_failed_leaves_nothing_to_the_next(schedule):
    reference, model = pair(layers(nn.Linear(4, 4), Failing()), sl.Mesh.simulated({"pp": 2}), pipeline={"pp": ["1"]})
    run = sl.accumulate(lambda x: cubes(model, x), schedule)
    run(rows())
    Fails.pending = True
    with pytest.raises(torch.OutOfMemoryError):
        run(rows())
    model.zero_grad()
    run(rows())
    one_device(lambda x: cubes(reference, x), rows())
    assert_same_gradients(model, reference)


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
            x = x.clamp(-1, 1) if x.isinf().any() else x
        return x


def test_reading_an_activation_warns_and_its_collectives_are_planned():
    reference, model = two_stages(Checked().double())
    with pytest.warns(UserWarning, match="reads an activation, so each microbatch runs up to this line at once"):
        ran = assert_same_step(model, reference, cubes, rows())
        planned = sl.accumulate(lambda x: cubes(model, x)).plan(rows()).collectives
    assert collections.Counter(c.kind for c in planned) == collections.Counter(c.kind for c in ran)
    assert not any(c.source.endswith(":0") for c in planned)


def test_a_frozen_head_outside_the_model_is_held_once(monkeypatch):
    reference, model = two_stages(layers())
    head, held = nn.Linear(4, 9).double().requires_grad_(False), []
    monkeypatch.setattr(step, "check_step", lambda microbatches, *_: held.extend(microbatches))
    assert_same_step(model, reference, lambda m, x: F.relu(head(m(x)), inplace=True).mean(), rows())
    copies = {own[0].data_ptr() for each in held for own in each.operands.columns if own[0].shape == (9, 4)}
    assert copies == {head.weight.data_ptr()}
