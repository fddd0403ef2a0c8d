"""A tensor that `forward` or a hook keeps is one more result of the call."""

import pytest
import torch
from torch import nn

import shardlang as sl
from tests.modules.models import MLP, assert_same_weights, grid, mlp, pair, traces, whole
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})
BATCHES = [randn(4, 6, seed=seed).detach() for seed in range(5)]
RECORDED = {}


class Auxiliary(nn.Sequential):
    """Keeps a loss in the way that `keep` says."""

    def __init__(self, keep):
        super().__init__(*mlp())
        self.keep, self.losses = keep, []

    def forward(self, input):
        hidden = self[0](input)
        self.keep(self, hidden.square().mean())
        return self[2](hidden)


def as_an_attribute(module, loss):
    module.losses = loss


def in_a_new_list(module, loss):
    module.losses = [loss, 2 * loss]


def in_the_same_list(module, loss):
    module.losses.clear()
    module.losses.append(loss)


def trains_on_the_kept_loss(mesh, keep):
    reference, model = pair(lambda: Auxiliary(keep), MLP, {"input": "<dp: S(0)>"}, "dp", grid(mesh))
    for index, x in enumerate(BATCHES):
        for module in (reference, model):
            with traces() as made:
                module(x)
            (module.losses if torch.is_tensor(module.losses) else sum(module.losses)).backward()
        assert index < 3 or not made
        torch.testing.assert_close(model.losses, reference.losses)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("keep", [as_an_attribute, in_a_new_list, in_the_same_list])
def test_an_auxiliary_loss_is_there_after_each_call_without_a_new_trace(on_four, keep):
    on_four(trains_on_the_kept_loss, keep)


def accumulated(module, loss):
    module.losses = [sum(module.losses) + loss.detach()]


def shifted(module, loss):
    module.losses = [*module.losses[-1:], loss.detach()]


def the_first_two(module, loss):
    if len(module.losses) < 2:
        module.losses.append(loss.detach())


def started_then_extended(module, loss):
    if not module.losses:
        module.losses = []
    module.losses.append(loss.detach())


@pytest.mark.parametrize("keep", [accumulated, shifted, the_first_two, started_then_extended])
def test_a_forward_that_reads_what_it_kept_is_right(keep):
    reference, model = pair(lambda: Auxiliary(keep), MLP, mesh=MESH)
    for x in BATCHES[:4]:
        reference(x), model(x)
        torch.testing.assert_close(model.losses, reference.losses)


class Recorder:
    def __call__(self, module, args, result):
        self.latest = result


def test_hooks_keep_activations_in_lists_dicts_globals_variables_and_objects():
    reference, model = pair(mlp, MLP, {"input": "<dp: S(0)>"}, "dp", MESH)
    listed, by_name, latest, recorder = [], {}, None, Recorder()

    def keep(module, args, result):
        nonlocal latest
        listed.append(result.detach())
        by_name["tanh"] = RECORDED["tanh"] = latest = result

    model[1].register_forward_hook(keep)
    model[1].register_forward_hook(recorder)
    sl.plan(model, BATCHES[0])
    assert not listed and latest is None
    for x in BATCHES[:3]:
        model(x)
        for kept in (listed[-1], by_name["tanh"], RECORDED["tanh"], latest, recorder.latest):
            assert kept.type == sl.Type("<dp: S(0), tp: S(1)>")
            torch.testing.assert_close(whole(kept), reference[:2](x))
    torch.testing.assert_close([whole(kept) for kept in listed], [reference[:2](x) for x in BATCHES[:3]])


def test_a_kept_tensor_stays_when_a_later_call_keeps_none():
    model = sl.parallelize(
        Auxiliary(lambda module, loss: module.training and as_an_attribute(module, loss)).double(), mesh=MESH
    )
    model(BATCHES[0])
    kept = model.losses
    model.eval()(BATCHES[1])
    assert model.losses is kept
