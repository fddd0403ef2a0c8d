"""Gradients through tensor code on `Sharded` values: hooks, `autograd.grad`, and users' own autograd functions."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.eager.support import compare, matrix, on_both


class Cube(torch.autograd.Function):
    """Its backward is not that of its ops, so that a test sees which one ran."""

    @staticmethod
    def forward(ctx, x, y):
        out = x**3 + y
        ctx.save_for_backward(x, out)
        return out, x.sum(0)

    @staticmethod
    def backward(ctx, gradient, of_sum):
        x, out = ctx.saved_tensors
        return gradient * x + of_sum, gradient * out


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, as_view):
        return x.view_as(x) if as_view else x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


@sl.shard_fn
def energy(x, y):
    return (x * y).tanh().sum()


def ops(x, y):
    ((x * y).sum(0).exp() @ x[1] + y.T[2:4].norm() + x[x > 0].sum() + y.sum() * y).sum().backward()


def a_plain_operand(x, y):
    scale, row = matrix(2, ()).requires_grad_(), matrix(3, (6,)).requires_grad_()
    (x * scale + (y * row).sin()).backward(matrix(4))
    return scale.grad, row.grad


def writes_with_a_gradient(x, y):
    z = x * 2
    z.mul_(y).sigmoid_()
    z = z + 0
    row = z[3]
    z[1:3].mul_(y[:2])
    z[0, 0] = y.sum()
    z.T[1].zero_()
    z += x
    (z.square().sum() + row.sum()).backward()
    return z, row


def autograd_grad(x, y):
    z, unused = x * y, y * 2
    return torch.autograd.grad([energy(z, y), z], [x, z, unused], [None, matrix(2)], allow_unused=True)


def backward_to_some_inputs(x, y):
    energy(x, y).backward(inputs=[y])
    torch.autograd.backward([x * 2], [y.detach()])


def a_users_function(x, y):
    out, total = Cube.apply(x, y * 2)
    twice, _ = Cube.apply(out, out)
    (energy(out, y) + total.sum() + twice.mean()).backward()
    return out.requires_grad, out.is_leaf


def a_function_that_returns_its_input(x, y):
    energy(Reverse.apply(x, False), Reverse.apply(y * 2, True)).backward()


def a_function_that_writes(x, y):
    z = x * y
    DoubleInPlace.apply(z)
    energy(z, y).backward()


def a_function_after_thawing(x, y):
    x.requires_grad_(False)
    frozen = Cube.apply(x, y.detach())[0].requires_grad
    Cube.apply(x.requires_grad_(), y)[0].sum().backward()
    return frozen


def checkpoints(x, y):
    for reentrant in (True, False):
        checkpoint(lambda a, b: Cube.apply(a, b * a)[0].sin(), x, y, use_reentrant=reentrant).sum().backward()


def a_cast_made_in_cpp(x, y):
    torch.as_tensor(y, dtype=torch.float32).sum().backward()


def hooks(x, y):
    seen, z = [], x * y
    loss = energy(z, y) + z.sum() + x.sum()
    handles = [t.register_hook(lambda gradient: gradient / gradient.norm()) for t in (z, x)]
    y.register_hook(lambda gradient: seen.append(gradient.clone()))
    y.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()) if leaf is y else None)
    loss.backward(retain_graph=True)
    first = torch.autograd.grad(loss, x, retain_graph=True)
    for handle in handles:
        handle.remove()
    loss.backward()
    return seen, first


def a_hook_after_a_cast(x, y):
    seen = []
    x.register_hook(lambda gradient: seen.append(gradient.clone()))
    x.data = x.data.float()
    x.square().sum().backward()
    return seen


def a_shape_changed_in_place(x, y):
    z = x * y
    row = z[1]
    z.t_().unsqueeze_(0).mul_(y.T)
    (z.sum() + row.square().sum()).backward()


def retained_gradients(x, y):
    z = x * y
    z.retain_grad()
    energy(z, y).backward()
    return z.grad


def writing_gradients(x, y):
    energy(x, y).backward()
    x.grad[1:3].zero_()
    x.grad.data.mul_(2)
    y.grad = x.grad + 1
    energy(x, y).backward()
    return x.grad is x.grad


def resizing_a_leaf(x, y):
    energy(x, y).backward()
    x.grad, x.data = None, matrix(2, (10, 6))
    (x.sum(0) * y).sum().backward()


def a_modules_backward_hook(x, y):
    seen, layer = [], torch.nn.Tanh()
    layer.register_full_backward_hook(lambda _, of_input, of_output: seen.extend([*of_input, *of_output]))
    energy(layer(x), y).backward()
    return seen


PROGRAMS = [
    resizing_a_leaf,
    a_modules_backward_hook,
    ops,
    a_plain_operand,
    writes_with_a_gradient,
    autograd_grad,
    backward_to_some_inputs,
    a_users_function,
    a_function_that_returns_its_input,
    a_function_that_writes,
    a_function_after_thawing,
    checkpoints,
    a_cast_made_in_cpp,
    hooks,
    a_hook_after_a_cast,
    a_shape_changed_in_place,
    retained_gradients,
    writing_gradients,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_equal_one_device(ranks, program):
    on_both(ranks, compare, program, True)


def check_autograd_refuses(mesh):
    x = sl.shard(matrix(0).requires_grad_(), "<a: S(0)>")
    for write in (lambda: x.add_(1), lambda: x[1].zero_(), lambda: x.normal_()):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            write()
    for loss in (lambda: Cube.apply(x, x)[0].sum(), lambda: (x * x).sum()):
        saved = loss()
        with torch.no_grad():
            x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()


def test_what_autograd_refuses_on_one_device_is_refused(ranks):
    on_both(ranks, check_autograd_refuses)


def test_a_backward_that_fails_leaves_no_gradient_waiting_for_a_hook():
    pieces = [torch.ones(2, requires_grad=True) for _ in range(2)]
    x = sl.from_local(pieces, "<a: V>", sl.Mesh.simulated({"a": 2}))
    x.register_hook(lambda gradient: gradient * 2)
    failing = x.shards[1] * 1
    failing.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing.sum() + (x.shards[0] * 7).sum()).backward()
    x.shards[1].sum().backward()
    assert [shard.tolist() for shard in x.grad.shards] == [[0, 0], [2, 2]]
