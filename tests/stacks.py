"""A stack of linear layers with sharded weights, and a comparison of one call with one device and with its plan."""

import torch
import torch.nn.functional as F

import shardlang as sl
from tests.ranks import counting
from tests.reference import randn


def stack(x, weights: "<dp: R>"):
    for weight in weights:
        x = torch.tanh(F.linear(x, weight))
    return x.square().sum()


def stack_inputs(mesh, stored="<dp: S(0)>", layers=4, rows=8, width=8):
    """The arguments of `stack`, whole and sharded."""
    weights = [(randn(width, width, seed=layer) / width**0.5).detach().requires_grad_() for layer in range(layers)]
    whole = randn(rows, width, seed=99), weights
    return whole, sl.shard(whole, ("<dp: S(0)>", stored), mesh)


def assert_same_gradients(args, whole):
    (x, weights), (whole_x, whole_weights) = args, whole
    gradients = [None if leaf.grad is None else leaf.grad.full() for leaf in (x, *weights)]
    expected = [leaf.grad for leaf in (whole_x, *whole_weights)]
    torch.testing.assert_close(gradients, expected, rtol=1e-10, atol=1e-10, check_device=False)


def step_as_planned(fn, *args):
    """The result of one forward and backward. On real ranks it must make the plan's calls, in the plan's order."""
    plan = fn.plan(*args)
    with counting() as calls:
        result = fn(*args)
        result.backward()
    if result.mesh.backend.kind == "distributed":
        assert [call.kind for call in calls] == [collective.kind for collective in plan.collectives]
    return result
