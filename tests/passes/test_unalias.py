"""Memory that one device keeps apart stays apart, whatever views the passes and the shards' shapes allow."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import agrees, randn

DP = sl.Mesh.simulated({"dp": 2})

ACCUMULATING = {
    "folded rows": (lambda x, a, b: F.linear(x, x.new_ones(4, 4)) + a + b, (2, 3, 4), "<dp: S(0)>"),
    "a view on replicas": (lambda x, a, b: (x + a).view(-1) * 1 + b.view(-1), (2, 3), "<dp: I>"),
    "scalars": (lambda x, a, b: torch.stack([x, a, b]), (), "<dp: I>"),
    "a sum of one row each": (lambda x, a, b: (x + a).sum(0) + b.sum(0), (2, 3), "<dp: S(0)>"),
}


@pytest.mark.parametrize("case", ACCUMULATING)
def test_gradients_accumulate_in_memory_of_their_own(case):
    function, shape, type = ACCUMULATING[case]
    whole = [randn(*shape, seed=seed) for seed in range(3)]
    args, fn, expected = sl.shard(whole, type, DP), sl.shard_fn(function), function(*whole)
    cotangent = randn(*expected.shape, seed=7).detach()
    once = torch.autograd.grad(expected, whole, cotangent.clone())
    for _ in range(3):
        fn(*args).backward(cotangent)
    torch.testing.assert_close([arg.grad.full() for arg in args], [3 * gradient for gradient in once])
    assert torch.equal(cotangent, randn(*expected.shape, seed=7))


def test_a_residual_block_copies_no_gradient():
    def block(x, w, b):
        return x + F.linear(x, w, b).relu() + b

    _, plan = agrees(block, DP, (randn(2, 3, 4), "<dp: S(0)>"), (randn(4, 4), "<dp: R>"), (randn(4), "<dp: R>"))
    assert "slice" not in plan.code


@pytest.mark.parametrize(
    ("function", "type"),
    [
        (lambda x: x.T.reshape(6).reshape(3, 2), "<dp: I>"),
        (lambda x: x.T.contiguous(), "<dp: S(0)>"),
        (lambda x: x[:, None].expand(2, 2, 3).reshape(4, 3)[::2], "<dp: S(1)>"),
    ],
    ids=["reshaped twice", "one row each", "expanded"],
)
def test_a_result_that_one_device_copies_is_the_callers_to_change(function, type):
    whole = randn(2, 3).detach()
    x = sl.shard(whole, type, DP)
    result = sl.shard_fn(function)(x)
    assert torch.equal(result.full(), function(whole))
    for shard in result.shards:
        shard.zero_()
    assert torch.equal(x.full(), whole)


class Scaled(torch.autograd.Function):
    """Like many fused kernels, it takes its operands to be contiguous, and writes a gradient over one of them."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return (x.view(-1) * scale.view(-1)).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient), None


def test_a_kernel_that_overwrites_a_constant_gets_a_new_one_in_each_call():
    def scale(x):
        return Scaled.apply(x, torch.arange(4.0, dtype=x.dtype)).sin().sum()

    whole = randn(4)
    fn, x = sl.shard_fn(scale), sl.shard(whole, "<dp: I>", DP)
    for _ in range(2):
        fn(x).backward()
        scale(whole).backward()
    torch.testing.assert_close(x.grad.full(), whole.grad)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x.T.reshape(12).reshape(3, 4),
        lambda x: sl.reshard(x, "<dp: I>").T.to(torch.float32, memory_format=torch.contiguous_format),
        lambda x: x.contiguous(),
    ],
    ids=["reshaped twice", "cast after a gather", "an argument with other strides"],
)
def test_a_kernel_gets_contiguous_operands_where_it_does_on_one_device(prepare):
    def scale(x):
        x = prepare(x)
        return Scaled.apply(x, torch.full_like(x, 2))

    whole = randn(3, 4).detach().T
    for x in (whole, sl.shard(whole, "<dp: S(0)>", DP)):
        with DP:
            result = sl.shard_fn(scale)(x)
        assert torch.equal(result.full(), scale(whole.contiguous()))
