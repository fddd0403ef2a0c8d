"""An `autograd.Function` without a rule runs on shards if it works element by element, and only then."""

import pytest
import torch

import shardlang as sl

SEEN = []
NORMALISE = False
ROW = torch.arange(6.0).view(2, 3)


def function(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Function


def remembered(gradient, x):
    SEEN.append(gradient)
    return gradient


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


ELEMENTWISE = {
    "own gradient": function(torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2).to(g.dtype)).apply,
    "straight through": function(torch.round, lambda g, x: g).apply,
    "gradient reversal": function(lambda x: x.view_as(x), lambda g, x: -g).apply,
    "nonlinear backward": function(torch.clone, lambda g, x: g.clamp(-0.1, 0.1)).apply,
    "setup_context": lambda x: Scaled.apply(x, 0.5),
}
OTHERS = {
    "reduces in forward": function(lambda x: x - x.mean(), lambda g, x: g).apply,
    "reduces in backward": function(torch.clone, lambda g, x: g / g.norm()).apply,
    "reads a size in forward": function(lambda x: x / len(x), lambda g, x: g).apply,
    "reads a size in backward": function(torch.clone, lambda g, x: g / x.shape[0]).apply,
    "may reduce in a later call": function(torch.clone, lambda g, x: g / g.norm() if NORMALISE else g).apply,
    "keeps its gradient": function(torch.clone, remembered).apply,
    "reads a tensor from outside": function(lambda x: x * ROW, lambda g, x: g).apply,
}


@pytest.mark.parametrize("name", [*ELEMENTWISE, *OTHERS])
def test_only_an_elementwise_function_keeps_its_split(name):
    apply = (ELEMENTWISE | OTHERS)[name]

    @sl.shard_fn
    def f(x: "<dp: S(0)>", w: "<dp: I>"):
        return apply(x * w).square().sum()

    torch.manual_seed(0)
    x, w = torch.randn(2, 3), torch.randn(3, requires_grad=True)
    expected = torch.autograd.grad(apply(x * w).square().sum(), w)[0]
    with sl.Mesh.simulated({"dp": 3}):
        f(x, w).backward()
        assert bool(f.plan(x, w).fallbacks) == (name in OTHERS)
    torch.testing.assert_close(w.grad, expected)
