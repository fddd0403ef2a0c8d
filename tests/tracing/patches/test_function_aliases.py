"""An autograd function keeps its backward when it is called by an alias that was taken before the trace."""

import pytest
import torch

import shardlang as sl
from tests.reference import agrees, randn
from tests.tracing.in_place import Doubled

MESH = sl.Mesh.simulated({"tp": 2})


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(x, shift=1.0, scale=2.0):
        return x * scale + shift, x > 0

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.mark_non_differentiable(outputs[1])
        ctx.scale = inputs[2]

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.scale * 5, None, None


reverse, affine, doubling = Reverse.apply, Affine.apply, Doubled.apply


def without_gradient(x):
    with torch.no_grad():
        frozen = reverse(x) * 2
    return frozen * x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: reverse(x).sin(),
        lambda x: torch.mul(*affine(x)),
        pytest.param(
            lambda x: affine(x, scale=3.0)[0] + Affine.apply(x, scale=4.0)[0],
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch's own apply takes no keywords"),
        ),
        lambda x: doubling(y := x.clone()) + y,
        without_gradient,
    ],
)
def test_an_alias_has_the_functions_own_backward(function):
    agrees(function, MESH, (randn(5, 3), "<tp: S(0)>"))


def test_an_alias_takes_a_weight_from_outside_the_function():
    weight, x = randn(3), randn(5, 3).detach()
    sl.shard_fn(lambda x: (reverse(weight) * x).sum())(sl.shard(x, "<tp: S(0)>", MESH)).backward()
    torch.testing.assert_close(weight.grad, -x.sum(0))
