"""With a batch for each process, a weight that is used outside the module gets the sum of their gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl
from shardlang.modules.parallel import called_by_a_library
from tests.modules.models import MLP, assert_same_weights, build, mlp, pair, step_both, whole
from tests.reference import randn

OWN = {"input": "<dp: V>"}


def added_in_place(module, x):
    hidden = module(x)
    hidden += module[2].bias
    return hidden


class FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ hidden


USES = {
    "function": lambda module, x: FusedHead.apply(module(x), module[0].weight),
    "function of a copy": lambda module, x: FusedHead.apply(module(x), 2 * module[0].weight),
    "linear": lambda module, x: F.linear(module(x), module[0].weight, module[0].bias),
    "own input": lambda module, x: x @ module[0].weight.T.double(),
    "elementwise": lambda module, x: module(x) * module[2].bias.exp(),
    "penalty": lambda module, x: module(x).sum() + module[2].weight.square().sum(),
    "detached": lambda module, x: module(x) @ module[2].weight.detach(),
    "lookup": lambda module, x: F.embedding((x > 0).long(), module[0].weight),
    "joined": lambda module, x: torch.cat([module[2].bias.expand(1, 6), module(x)]),
    "full": lambda module, x: module(x) @ getattr(weight := module[2].weight, "full", weight.clone)(),
    "same shape": lambda module, x: module(x[:1]) + module[2].bias[None],
    "in place": added_in_place,
}


def assert_sums_gradients(model, reference, use):
    mesh, pieces = next(model.parameters()).mesh, randn(5, 6).detach().split(3)
    model.zero_grad()
    reference.zero_grad()
    for differentiated in (False, True):
        with torch.set_grad_enabled(differentiated):
            result = use(model, pieces[mesh.rank // 2])
        torch.testing.assert_close(
            torch.tensor(result.tolist()).float(), use(reference, pieces[mesh.rank // 2]).float()
        )
    result.square().sum().backward()
    sum(use(reference, piece).square().sum() for piece in pieces).backward()
    assert_same_weights(model, reference)


def weights_are_used_outside(types, fsdp):
    reference, model = pair(mlp, types, OWN, fsdp, sl.Mesh.distributed({"dp": 2, "tp": 2}))
    for name, use in USES.items():
        try:
            assert_sums_gradients(model, reference, use)
        except Exception as error:
            raise AssertionError(name) from error
    assert_sums_gradients(copy.deepcopy(model), reference, USES["function"])
    assert_sums_gradients(model, reference, USES["linear"])
    for module in (reference, model):
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        torch.optim.AdamW(module.parameters(), 0.1).step()
        module[0].weight.data = module[0].weight.data * torch.arange(6.0) + torch.ones(9, 6)
        module[2].weight.data += module[2].weight.data @ torch.eye(9, dtype=torch.float64)
        module[0].bias = nn.Parameter(module[0].bias + torch.ones(9))
    assert_sums_gradients(model, reference, USES["linear"])


@pytest.mark.parametrize(("types", "fsdp"), [({}, None), (MLP, "dp")])
def test_an_op_outside_takes_a_plain_tensor_as_this_processs_piece(ranks, types, fsdp):
    ranks.run(weights_are_used_outside, types, fsdp)


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, input):
        return super().forward(input), self.bias.sum().exp()


def a_whole_result_meets_a_piece():
    reference, model = pair(Tempered, {}, OWN, "dp", sl.Mesh.distributed({"dp": 2, "tp": 2}))
    assert_sums_gradients(model, reference, lambda module, x: torch.mul(*module(x)))


def test_the_gradients_of_a_result_that_depends_only_on_weights_are_summed(ranks):
    ranks.run(a_whole_result_meets_a_piece)


def later_parameters_are_used_outside():
    reference, model = pair(mlp, MLP, OWN, "dp", sl.Mesh.distributed({"dp": 2, "tp": 2}))
    for module in (reference, model):
        module[2].head = build(lambda: nn.Linear(6, 2))
        module.scale = nn.Parameter(torch.ones(2, dtype=torch.float64))
    assert_sums_gradients(model, reference, lambda module, x: module[2].head(module(x)) * module.scale)


def test_the_gradients_of_a_head_that_is_added_later_and_called_directly_are_summed(ranks):
    ranks.run(later_parameters_are_used_outside)


def a_library_passes_the_whole_batch():
    reference, model = pair(mlp, MLP, OWN, "dp", sl.Mesh.distributed({"dp": 2, "tp": 2}))
    x = randn(4, 6).detach()
    with called_by_a_library(whole, {"*": sl.Type("<dp: S(0)>")}):
        step_both(model, reference, lambda module: USES["penalty"](module, x))


def test_plain_tensors_are_whole_while_a_trainer_splits_the_batch_itself(ranks):
    ranks.run(a_library_passes_the_whole_batch)
