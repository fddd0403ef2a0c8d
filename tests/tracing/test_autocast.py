"""Autocast and the gradient modes, set inside or around a shard_fn."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.T, x.T @ gradient


@torch.library.custom_op("test_autocast::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


product.register_fake(torch.mm)


def switched_off(x, w):
    with torch.autocast("cpu", enabled=False):
        return torch.einsum("ij,jk->ik", x, w) + x @ w


def in_place(x, w):
    return torch.zeros(5, 4).addmm_(x, w)


FUNCTIONS = {
    "matmul": lambda x, w: x @ w,
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "einsum": lambda x, w: torch.einsum("ij,jk->ik", x, w),
    "einsum without a product": lambda x, w: torch.einsum("ij,j->ij", x, w[0]),
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "inner": lambda x, w: torch.inner(x, w),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w, w]),
    "attention": lambda x, w: F.scaled_dot_product_attention(x[None], w[None], w[None]),
    "convolution": lambda x, w: F.conv1d(x[..., None], w[..., None]),
    "a loss in float32": lambda x, w: F.mse_loss(x @ w, x),
    "promotion": lambda x, w: torch.cat([x @ w, x]),
    "a norm": lambda x, w: F.layer_norm(x @ w, (4,)),
    "a checkpoint": lambda x, w: torch.utils.checkpoint.checkpoint(torch.mm, x, w, use_reentrant=False),
    "an autograd.Function": Product.apply,
    "a custom op": lambda x, w: product(x.detach(), w.detach()) + 0 * (x @ w),
    "switched off": switched_off,
    "in place": in_place,
}


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_autocast_gives_one_devices_dtypes_and_values(name, inside):
    def function(x, w):
        if not inside:
            return FUNCTIONS[name](x, w)
        with torch.autocast("cpu", torch.bfloat16):
            return FUNCTIONS[name](x, w)

    wholes = [t.detach().float().requires_grad_() for t in (randn(5, 4), randn(4, 4))]
    args = [sl.shard(whole, type, MESH) for whole, type in zip(wholes, ("<dp: S(0)>", "<>"))]
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        expected, result = function(*wholes), sl.shard_fn(function)(*args).full()
    torch.testing.assert_close(result, expected)
    (expected.sum() + result.sum()).backward()
    # Each rank rounds its own term of the weight's gradient to bfloat16.
    torch.testing.assert_close([a.grad.full() for a in args], [w.grad for w in wholes], rtol=2**-6, atol=2**-5)


def test_each_state_of_autocast_has_its_own_trace_and_none_leaks_a_tracer():
    weight = torch.nn.Parameter(torch.ones(4, 4))
    fn, x = sl.shard_fn(lambda x: x @ weight), sl.shard(torch.ones(2, 4), "<dp: S(0)>", MESH)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert fn(x).dtype == dtype and (torch.ones(2, 4) @ weight).sum() == 32
    assert fn(x).dtype == torch.float32


def without_gradients(x, w):
    with torch.no_grad():
        scale = (x @ w).norm()
        with torch.enable_grad():
            kept = x * 2
    assert kept.requires_grad and not scale.requires_grad
    return kept / scale


def in_inference_mode(x, w):
    with torch.inference_mode():
        scale = (x @ w).norm()
    return x / scale.clone()


def detached(x, w):
    assert (x @ w).requires_grad and not (x @ w).detach().requires_grad and not x.argmax().requires_grad
    return x / (x @ w).detach().norm() + (x @ w).data.sum()


@pytest.mark.parametrize("function", [without_gradients, in_inference_mode, detached])
def test_what_has_no_gradient_has_no_collective_in_backward(function):
    _, plan = agrees(function, MESH, (randn(5, 4), "<dp: S(0)>"), (randn(4, 4), "<tp: S(1)>"))
    assert kinds(plan, "backward") == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_does_not_spoil_the_next(mode):
    seen = []
    fn = sl.shard_fn(lambda x: seen.append((x.requires_grad, (x * 2).requires_grad)) or x * torch.tensor([1.0, 2]))
    x = sl.shard(torch.ones(2, requires_grad=True), "<dp: S(0)>", MESH)
    with mode():
        assert not fn(x).requires_grad
    fn(x).full().sum().backward()
    assert seen == [(True, False), (True, True)] and x.grad.full().tolist() == [1, 2]


def test_enable_grad_under_the_callers_no_grad_is_refused():
    with torch.no_grad(), pytest.raises(sl.ShardTypeError, match="enable_grad"):
        sl.shard_fn(torch.enable_grad()(lambda x: x * 2))(sl.shard(randn(4), "<>", MESH))


def test_each_default_dtype_has_its_own_trace():
    fn, x = sl.shard_fn(lambda x: x / 2 + torch.ones(4)), sl.shard(torch.arange(4), "<dp: S(0)>", MESH)
    assert fn(x).full().dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert fn(x).dtype == fn(x).full().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
