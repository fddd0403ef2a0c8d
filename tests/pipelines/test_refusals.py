"""What a pipeline cannot run is refused at the user's line, before any gradient has changed."""

import pytest
import torch
from torch import nn

import shardlang as sl
from tests.pipelines.models import pair, stack, tokens


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def write_into_a_view(model, batch):
    logits = model(batch)
    first = logits[0]
    logits.mul_(2)
    return first.sum()


def write_a_weight(model, batch):
    loss = model(batch, batch)
    with torch.no_grad():
        model.embed.weight.mul_(2)
    return loss


def write_through_data(model, batch):
    model.embed.weight.data.mul_(2)
    return model(batch, batch)


def freeze_in_turn(model, batch):
    model.embed.requires_grad_(len(batch[0]) == 4)
    return model(batch, batch)


def use_an_earlier_loss(model, batch, earlier=[]):  # noqa: B006
    earlier.append(model(batch, batch))
    return earlier[-1] + earlier[0]


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda model, x: model(x, x) * model(x, x).item(), "item.. needs a result of a pipeline"),
        (lambda model, x: model(x, x) if model(x, x) > 0 else None, "bool.. needs a result of a pipeline"),
        (lambda model, x: model(x).nonzero().sum(), "nonzero.. needs a result of a pipeline"),
        (lambda model, x: Doubled.apply(model(x, x)), "An autograd.Function needs a result of a pipeline"),
        (lambda model, x: torch.zeros(()).add_(model(x, x)), "The write of add_.. needs a result"),
        (lambda model, x: model(x, x).backward(), "backward.. needs a result of a pipeline"),
        (lambda model, x: model(x), "must return a scalar"),
        (lambda model, x: model(x, x).detach(), "has no gradient"),
        (lambda model, x: (model(x, x), torch.ones((), requires_grad=True))[1], "does not come from it"),
        (lambda model, x: sl.reshard(model(x), "<pp: At(0)>").sum(), r"(?s)1 back to stage 0.*At\(0, stage=2\)"),
        (lambda model, x: sl.reshard(model(x), "<pp: S(0)>").sin().sum(), "needs all stages at once"),
        (write_into_a_view, "The write of mul_.. needs a result"),
        (write_a_weight, "embed.weight is written after a call that reads it"),
        (write_through_data, "embed.weight is written after a call that reads it"),
        (freeze_in_turn, "embed.weight is frozen after a call that reads it"),
        (lambda model, x: nn.BatchNorm1d(38).double()(model(x)[0]).sum(), "The write of batch_norm"),
        (use_an_earlier_loss, "a result of another microbatch"),
    ],
)
def test_a_function_that_a_pipeline_cannot_run_is_refused(loss, words):
    _, model = pair(stack(2), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    with pytest.raises(sl.ShardTypeError, match=words) as caught:
        sl.accumulate(lambda batch: loss(model, batch))(tokens((2, 4), (2, 5)))
    assert "test_refusals.py" in str(caught.value) or "models.py" in str(caught.value)
    assert all(p.grad is None for p in model.parameters())
    model(*tokens((2, 4), (2, 4))).backward()
