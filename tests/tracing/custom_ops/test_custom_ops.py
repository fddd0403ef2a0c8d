"""Custom autograd functions and custom ops that have no rule."""

import pytest
import torch
import torch.distributed as dist
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.ranks import counting
from tests.reference import agrees, kinds, randn
from tests.tracing.in_place import Doubled

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


class Clamped(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


clamped = Clamped.apply


def clamped_gradient(weight_type, data_type, mesh=None):
    mesh = mesh or sl.Mesh.distributed({"dp": 2, "other": 2})
    w = sl.shard(torch.ones((), requires_grad=True), "<>", mesh)
    fn = sl.shard_fn(lambda w, x: (clamped(w) * x).sum(), in_types=(weight_type, data_type))
    fn(w, sl.shard(torch.tensor([0.8, 0.8]), "<dp: S(0)>", mesh)).backward()
    return [gradient.item() for gradient in w.grad.shards]


@pytest.mark.parametrize("weight_type", ["<dp: I>", "<dp: R>"])
@pytest.mark.parametrize("data_type", ["<dp: S(0)>", "<dp: V>"])
def test_a_custom_backward_sees_the_sum_of_a_shared_weights_gradient(weight_type, data_type, ranks):
    assert clamped_gradient(weight_type, data_type, MESH) == [1] * 4
    assert ranks.run(clamped_gradient, weight_type, data_type) == [[1]] * 4


class Normalised(Function):
    """In the newer style, with a default, several results and a backward that mixes all elements."""

    @staticmethod
    def forward(x, w, power=2):
        return x * w**power, x.argmax(), "text", None

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, *_):
        return gradient / gradient.norm(), gradient.amax(0), None


class InNumPy(Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().cumsum(0)) * x.max().item()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy()[::-1].copy())


class Outer(Function):
    @staticmethod
    def forward(ctx, x):
        return Doubled.apply(x.clone()) + TABLE

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(0)


TABLE = randn(4).detach()


@torch.library.custom_op("test_functions::halves", mutates_args=())
def halves(xs: list[torch.Tensor], scale: float) -> list[torch.Tensor]:
    return [x.cumsum(0) * scale for x in xs]


halves.register_fake(lambda xs, scale: [torch.empty_like(x) for x in xs])
halves.register_autograd(lambda ctx, gradients: ([g.clamp(-1, 1) for g in gradients], None))


@torch.library.custom_op("test_functions::unfaked", mutates_args=())
def unfaked(x: torch.Tensor) -> torch.Tensor:
    return x.sum(0)


def several(x, w):
    y, index, text, nothing = Normalised.apply(x, w)
    assert (text, nothing, index.requires_grad) == ("text", None, False)
    return y + index


def dirty(x, w):
    y = x * w
    row = y[0]
    assert Doubled.apply(y) is y
    return y + row


def under_inference_mode_off(x, w):
    with torch.inference_mode(False):
        return Clamped.apply(x * w) * 3


CALLS = {
    "an alias of apply": lambda x, w: clamped(x * w) * 3,
    "a pending sum": lambda x, w: clamped(x.sum(0)) * w * 3,
    "several results": several,
    "mark_dirty": dirty,
    "NumPy": lambda x, w: InNumPy.apply(x * w),
    "nested, with a table": lambda x, w: Outer.apply(x * w),
    "no_grad": lambda x, w: torch.no_grad()(clamped)(x) * w * x,
    "inference_mode(False)": under_inference_mode_off,
    "a custom op on lists": lambda x, w: torch.mul(*halves([x, w], 3.0)),
    "a custom op without a fake": lambda x, w: unfaked(x.detach()) * x * w,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_custom_function_has_its_own_backward(name):
    agrees(CALLS[name], MESH, (randn(5, 4), "<dp: S(0), tp: S(1)>"), (randn(4), "<tp: R>"))


def test_split_operands_are_gathered_and_listed_but_pieces_are_not():
    flipped = function(lambda x: x.flip(0), lambda gradient: gradient.flip(0))
    _, plan = agrees(lambda x: flipped(x), MESH, (randn(5, 4), "<dp: S(0)>"))
    assert len(plan.fallbacks) == 1 and "Kernel" in str(plan.fallbacks[0]) and kinds(plan, "forward") == ["all_gather"]
    fn = sl.shard_fn(lambda x: InNumPy.apply(x), in_types=("<dp: V>",))
    sl.testing.check(fn, randn(5, 4), mesh=MESH)
    assert not fn.plan(sl.shard(randn(5, 4), "<dp: S(0)>", MESH)).collectives


def function(forward, backward=lambda gradient: gradient):
    methods = {"forward": lambda ctx, x: forward(x), "backward": lambda ctx, gradient: backward(gradient)}
    return type("Kernel", (Function,), {name: staticmethod(method) for name, method in methods.items()}).apply


@torch.library.custom_op("test_functions::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: function(lambda y: y * x)(x * 2), "not one of its arguments"),
        (lambda x: function(torch.neg, lambda g: g * x)(x * 2), "backward of Kernel reads a traced tensor"),
        (lambda x: function(lambda y: y.detach().mul_(2) + 1)(x * 2), "mark_dirty"),
        (lambda x: Doubled.apply(x), "writes into the argument x"),
        (lambda x: function(lambda y: y + TABLE.add_(1))(x), "a tensor from outside"),
        (lambda x: function(torch.neg, lambda g: g * torch.rand_like(g))(x), "backward of Kernel draws"),
        (lambda x: function(lambda y: y[y > 0])(x), "needs a tensor's values"),
        (lambda x: function(lambda y: (y * 2, y.sum().item()))(x), "returns a Python object"),
        (lambda x: function(lambda y: {"y": y * 2})(x), "container"),
        (lambda x: function(lambda y: sl.reshard(y, "<dp: S(0)>"))(x), "Kernel"),
        (lambda x: clamped(x * 2).add_(1), "this kind of view"),
        (lambda x: bump(x.detach() * 2), "bump changes a tensor"),
    ],
)
def test_a_function_that_reaches_beyond_its_arguments_is_refused(call, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_fn(call)(sl.shard(randn(5, 4), "<dp: S(0)>", MESH))
    assert torch.equal(TABLE, randn(4))


def test_a_kernel_that_is_not_as_it_was_traced_is_refused_when_it_runs():
    x = sl.shard(torch.tensor([0.5, 2, 3]), "<>", MESH)
    for forward, message in [(lambda y: y.double() if y.is_cpu else y * 2, "float64"), (lambda y: y[y > 1], "shapes")]:
        with pytest.raises(sl.ShardTypeError, match=message):
            sl.shard_fn(lambda x, forward=forward: function(forward)(x))(x)


def unlisted_collectives():
    def summed(x):
        dist.all_reduce(x := x.clone())
        return x

    x = sl.shard(randn(4), "<>", sl.Mesh.distributed({"dp": 4}))
    for call in (summed, function(summed), function(torch.neg, summed)):
        with pytest.raises(sl.ShardTypeError, match=r"torch\.distributed"):
            sl.shard_fn(lambda x, call=call: call(x))(x)


def test_a_collective_that_no_plan_would_list_is_refused(ranks):
    ranks.run(unlisted_collectives)


class Gate(Function):
    """Gives its second argument no gradient."""

    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(gate)
        return x * gate

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def gated(x, y):
    return Gate.apply(x, checkpoint(lambda y: y.softmax(0), y, use_reentrant=False))


def gate_on_ranks():
    sl.register_rule(Gate, "... d, ... d -> ... d")
    mesh = sl.Mesh.distributed({"dp": 4})
    x, y = sl.shard([randn(3, 2), randn(3, 2, seed=1)], "<dp: S(0)>", mesh)
    fn = sl.shard_fn(gated)
    with counting() as calls:
        result = fn(x, y)
        result.local.sum().backward()
    assert [call.kind for call in calls] == [c.kind for c in fn.plan(x, y).collectives]
    return x.grad.full(), y.grad.full()


def test_a_backward_that_returns_none_keeps_full_ranks_in_step_with_an_empty_one(ranks):
    for gradients in ranks.run(gate_on_ranks, timeout=60):
        torch.testing.assert_close(gradients, (randn(3, 2, seed=1).softmax(0), torch.zeros(3, 2, dtype=torch.float64)))
