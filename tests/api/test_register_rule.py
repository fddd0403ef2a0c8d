"""Rules for users' own kernels."""

import pytest
import torch
from torch.autograd import Function

import shardlang as sl
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 3})


def norm(x, w):
    return x * x.square().mean(-1, keepdim=True).rsqrt() * w


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _through(forward):
    def backward(ctx, gradient):
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
            return torch.autograd.grad(forward(*inputs), inputs, gradient)

    return backward


def as_function(forward, backward=None):
    methods = {"forward": lambda x, w: forward(x, w), "setup_context": _save, "backward": backward or _through(forward)}
    kernel = type("Kernel", (Function,), {name: staticmethod(method) for name, method in methods.items()})
    return kernel, kernel.apply


_names = (f"test_register_rule::kernel{i}" for i in range(1000))


def as_op(forward, backward=None):
    op = torch.library.custom_op(next(_names), forward, mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor")
    op.register_fake(forward)
    op.register_autograd(backward or _through(forward), setup_context=_save)
    return op, op


BOTH = pytest.mark.parametrize("define", [as_function, as_op])


@BOTH
@pytest.mark.parametrize("rows", [7, 1])
def test_a_rule_lets_a_kernel_run_on_shards(define, rows):
    kernel, call = define(norm)
    sl.register_rule(kernel, "... d, d -> ... d", whole="d")
    result, plan = agrees(lambda x, w: call(x, w), MESH, (randn(3, rows, 4), "<dp: S(0), tp: S(1)>"), (randn(4), "<>"))
    assert str(result.type) == "<dp: S(0), tp: S(1)>" and not plan.fallbacks
    assert (kinds(plan, "forward"), kinds(plan, "backward")) == ([], ["all_reduce"])


@BOTH
def test_a_dimension_that_must_be_whole_is_gathered(define):
    kernel, call = define(norm)
    sl.register_rule(kernel, "... d, d -> ... d", whole="d")
    result, plan = agrees(lambda x, w: call(x, w), MESH, (randn(3, 4), "<dp: S(0), tp: S(1)>"), (randn(4), "<>"))
    assert str(result.type["dp"]) == "S(0)" and kinds(plan, "forward") == ["all_gather"]


@BOTH
def test_a_dimension_that_the_result_lacks_is_summed_over_ranks(define):
    kernel, call = define(lambda x, w: x @ w)
    sl.register_rule(kernel, "m k, k n -> m n")
    _, plan = agrees(lambda x, w: call(x, w), MESH, (randn(3, 2), "<tp: S(1)>"), (randn(2, 5), "<tp: S(0)>"))
    assert kinds(plan, "forward") == ["all_reduce"]


@BOTH
def test_a_rule_reaches_a_function_that_was_traced_before_it(define):
    kernel, call = define(norm)
    fn, args = sl.shard_fn(lambda x, w: call(x, w)), (sl.shard(randn(3, 4), "<dp: S(0)>", MESH), randn(4))
    assert fn.plan(*args).fallbacks
    sl.register_rule(kernel, "... d, d -> ... d", whole="d")
    assert not fn.plan(*args).fallbacks


@BOTH
def test_check_catches_a_rule_that_is_wrong_in_values(define):
    kernel, call = define(norm)
    fn = sl.shard_fn(lambda x, w: call(x, w), in_types=("<tp: S(1)>", "<>"))
    sl.register_rule(kernel, "... d, d -> ... d")
    with pytest.raises(AssertionError, match="the result"):
        sl.testing.check(fn, randn(3, 6), randn(6), mesh=MESH)
    sl.register_rule(kernel, "... d, d -> ... d", whole="d")
    sl.testing.check(fn, randn(3, 6), randn(6), mesh=MESH)


@BOTH
@pytest.mark.parametrize(
    "backward, culprit",
    [
        (lambda ctx, g: (g - g.mean(0), g.sum(0)), "gradient of x"),
        (lambda ctx, g: (g, g.sum(0).clamp(-0.1, 0.1)), "gradient of w"),
    ],
)
def test_check_catches_a_rule_that_is_wrong_only_in_the_gradient(define, backward, culprit):
    kernel, call = define(lambda x, w: x + w, backward)
    fn = sl.shard_fn(lambda x, w: call(x, w), in_types=("<tp: S(0)>", "<>"))
    sl.testing.check(fn, randn(6, 8), randn(8), mesh=MESH)
    sl.register_rule(kernel, "n d, d -> n d")
    with pytest.raises(AssertionError, match=culprit):
        sl.testing.check(fn, randn(6, 8), randn(8), mesh=MESH)


class Affine(Function):
    @staticmethod
    def forward(ctx, x, scale, bias):
        ctx.scale = scale
        return x * scale + (0 if bias is None else bias), x.detach().amax(-1)

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.scale, None, gradient.sum(0) if ctx.needs_input_grad[2] else None


@pytest.mark.parametrize("pattern, whole", [("n d,d->n d,n", "d"), (" ... d ,\n d -> ... d, ... ", ["d"])])
def test_numbers_are_skipped_and_a_last_tensor_may_be_none(pattern, whole):
    sl.register_rule(Affine.apply, pattern, whole)

    def both(x, bias):
        y, top = Affine.apply(x, 2.0, bias)
        return Affine.apply(y, 3.0, None)[0] + top[:, None].detach()

    _, plan = agrees(both, MESH, (randn(5, 4), "<tp: S(0)>"), (randn(4), "<>"))
    assert kinds(plan, "forward") == []


def test_an_op_may_be_named_by_its_entry_in_torch_ops():
    kernel, _ = as_op(norm)
    packet = getattr(torch.ops.test_register_rule, kernel._name)
    sl.register_rule(packet, "n _, _ -> n _")
    _, plan = agrees(lambda x, w: packet(x, w), MESH, (randn(3, 4), "<dp: S(0)>"), (randn(4), "<>"))
    assert kinds(plan, "forward") == []


@pytest.mark.parametrize(
    "op, pattern, whole, message",
    [
        (norm, "d -> d", "", "needs no rule"),
        (torch.ops.aten.mm, "m k, k n -> m n", "", "PyTorch's own"),
        (Affine, "n d, d", "", "needs one"),
        (Affine, None, "", "must be a string"),
        (Affine, "n (a b) -> n", "", "not the name"),
        (Affine, "n n -> n", "", "twice"),
        (Affine, "n d -> ... d", "", "no argument does"),
        (Affine, "n d -> n d", "e", "whole names 'e'"),
    ],
)
def test_a_bad_rule_is_refused_when_it_is_registered(op, pattern, whole, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.register_rule(op, pattern, whole)


@pytest.mark.parametrize(
    "pattern, message",
    [
        ("nd, d -> nd", "with spaces between names"),
        ("n d -> n d", "names 1 tensors"),
        ("n d, d -> n d, n", "names 2 results"),
        ("n d, n -> n d", "'n' is both 3 and 4 long"),
    ],
)
def test_a_rule_that_does_not_fit_a_call_is_refused_there(pattern, message):
    kernel, call = as_function(norm)
    sl.register_rule(kernel, pattern)
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_fn(lambda x, w: call(x, w))(sl.shard(randn(3, 4), "<dp: S(0)>", MESH), randn(4))
