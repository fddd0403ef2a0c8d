"""Kernels that need real memory, certain strides, or autocast's casts."""

import ctypes
import itertools

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.cuda.conftest import HOST_MEMORY

_names = (f"test_kernels::op{i}" for i in itertools.count())


def raw_copy(shapes, address=torch.Tensor.data_ptr):
    """An `autograd.Function` that works on addresses, as Triton does. It appends each input's shape to `shapes`."""

    def launch(x):
        out = torch.empty_like(x := x.contiguous())
        ctypes.memmove(address(out), address(x), x.nbytes)
        shapes.append(tuple(x.shape))
        return out

    methods = {"forward": lambda ctx, x: launch(x), "backward": lambda ctx, gradient: launch(gradient)}
    return type("RawCopy", (torch.autograd.Function,), {name: staticmethod(m) for name, m in methods.items()})


@HOST_MEMORY
@pytest.mark.parametrize("address", [torch.Tensor.data_ptr, lambda x: x.untyped_storage().data_ptr()])
@pytest.mark.parametrize("rule, sizes", [(None, {(7, 4)}), ("... d -> ... d", {(4, 4), (3, 4)})])
def test_a_kernel_on_raw_pointers_runs_only_on_real_memory_of_a_ranks_size(device, address, rule, sizes):
    kernel = raw_copy(shapes := [], address)
    if rule:
        sl.register_rule(kernel, rule, whole="d")
    whole = torch.randn(7, 4, device=device, requires_grad=True)
    x = sl.shard(whole, "<dp: S(0), tp: S(1)>", sl.Mesh.simulated({"dp": 2, "tp": 2}, device=device))
    result = sl.shard_fn(lambda x: kernel.apply(x * 2))(x).full()
    result.backward(whole.detach())
    assert torch.equal(result, whole * 2) and torch.equal(x.grad.full(), whole * 2) and set(shapes) == sizes


def raw_copy_on_real_ranks(device):
    kernel = raw_copy(shapes := [])
    sl.register_rule(kernel, "n d -> n d")
    whole = torch.arange(28.0, device=device).view(7, 4)
    x = sl.shard(whole, "<dp: S(0)>", sl.Mesh.distributed({"dp": 2}))
    assert torch.equal(sl.shard_fn(lambda x: kernel.apply(x))(x).full(), whole)
    return set(shapes)


@HOST_MEMORY
def test_every_real_rank_probes_a_kernel_at_the_first_ranks_size(pair, device):
    assert pair.run(raw_copy_on_real_ranks, device) == [{(4, 4)}, {(4, 4), (3, 4)}]


def test_a_kernel_on_raw_pointers_is_refused_where_there_is_no_memory():
    kernel = raw_copy([])
    x = sl.shard(torch.empty(8, 4, device="meta"), "<dp: S(0)>", sl.Mesh.abstract({"dp": 2}))
    with pytest.raises(sl.ShardTypeError, match=r"(?s)RawCopy launches a kernel.*register_fake"):
        sl.shard_fn(lambda x: kernel.apply(x)).plan(x)


def test_native_code_cannot_take_the_address_of_a_traced_tensor():
    x = sl.shard(torch.ones(4), "<>", sl.Mesh.simulated({"dp": 2}))
    with pytest.raises(RuntimeError, match=r"Cannot access data pointer"):
        sl.shard_fn(lambda x: torch._C.TensorBase.data_ptr(x))(x)


class InNumPy(torch.autograd.Function):
    """Returns a column-major result with a dimension of its own, and a sum over the rows."""

    @staticmethod
    def forward(ctx, x):
        rows = torch.from_numpy(x.numpy().copy())
        return rows.repeat(1, 2).T.contiguous().T, rows.sum(0)


def test_global_shapes_follow_from_a_ranks_results_and_the_rule():
    whole = torch.arange(15.0).view(5, 3)
    x, fn = sl.shard(whole, "<dp: S(0)>", sl.Mesh.simulated({"dp": 2})), sl.shard_fn(lambda x: InNumPy.apply(x))
    sl.register_rule(InNumPy, "n d -> n e, d", whole="d")
    torch.testing.assert_close([result.full() for result in fn(x)], InNumPy.apply(whole))
    sl.register_rule(InNumPy, "n d -> _ n, d", whole="d")
    with pytest.raises(sl.ShardTypeError, match=r"size of 3 in dimension 1 on the first rank, but it returns 6"):
        fn(x)


def product_op(shapes):
    def product(x, w):
        shapes.append(tuple(x.shape))
        return x @ w

    op = torch.library.custom_op(next(_names), product, mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor")
    op.register_fake(lambda x, w: x.new_empty(len(x), w.shape[1]))
    sl.register_rule(op, "m k, k n -> m n")
    return op


@pytest.mark.parametrize("has_autocast_rule", [False, True])
def test_under_autocast_an_op_with_a_fake_is_probed_at_most_once_at_a_ranks_size(device, has_autocast_rule):
    op, whole, w = product_op(shapes := []), torch.randn(8, 4, device=device), torch.randn(4, 4, device=device)
    if has_autocast_rule:
        op.register_autocast(device, torch.bfloat16)
    x = sl.shard(whole, "<dp: S(0)>", sl.Mesh.simulated({"dp": 4}, device=device))
    fn = sl.shard_fn(lambda x, w: op(x, w) + op(x * 2, w))
    with torch.autocast(device, torch.bfloat16):
        fn.plan(x, w)
        assert shapes == ([] if has_autocast_rule else [(2, 4)])
        torch.testing.assert_close(fn(x, w).full(), op(whole, w) + op(whole * 2, w))


def test_planning_on_an_abstract_mesh_runs_no_kernel_that_has_a_fake():
    op, mesh = product_op(shapes := []), sl.Mesh.abstract({"dp": 512})
    x, w = sl.shard(
        [torch.empty(2**30, 64, device="meta"), torch.empty(64, 64, device="meta")], ["<dp: S(0)>", "<>"], mesh
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert not sl.shard_fn(lambda x, w: op(x, w)).plan(x, w).collectives and not shapes


@pytest.mark.parametrize("type", ["<tp: S(0)>", "<tp: S(1)>"])
def test_scaled_mm_gets_a_column_major_weight_after_a_gather(device, type):
    a, w = (torch.randn(n, 32, device=device).to(torch.float8_e4m3fn) for n in (16, 48))
    one = torch.ones((), device=device)

    def function(a, w):
        return torch._scaled_mm(a, w.t(), one, one, out_dtype=torch.bfloat16)

    sharded = sl.shard(w, type, sl.Mesh.simulated({"tp": 2}, device=device))
    torch.testing.assert_close(sl.shard_fn(function)(a, sharded).full(), function(a, w))


def test_grouped_mm_gets_aligned_strides_after_a_gather():
    x, w, ends = torch.randn(6, 8), torch.randn(2, 5, 8), torch.tensor([2, 6], dtype=torch.int32)

    def function(x, w):
        return torch._grouped_mm(x, w.mT, ends)

    sharded = sl.shard(w, "<tp: S(1)>", sl.Mesh.simulated({"tp": 2}))
    torch.testing.assert_close(sl.shard_fn(function)(x, sharded).full(), function(x, w))


@pytest.mark.parametrize("view", [torch.t, lambda w: w[:, :4].t(), lambda w: w.view(2, 2, 6).permute(2, 0, 1)])
def test_a_users_kernel_gets_the_dimension_order_of_one_device_after_a_gather(device, view):
    class Innermost(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            return w + w.stride().index(1)

    w = torch.randn(4, 6, device=device)
    sharded = sl.shard(w, "<tp: S(0)>", sl.Mesh.simulated({"tp": 2}, device=device))
    assert torch.equal(sl.shard_fn(lambda w: Innermost.apply(view(w)))(sharded).full(), Innermost.apply(view(w)))


MIXED = {
    "inner": torch.inner,
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "einsum": lambda x, w: torch.einsum("ij,jk->ik", x, w),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w, w]),
    "linalg.matmul": torch.linalg.matmul,
    "vecdot": lambda x, w: torch.linalg.vecdot(x, w[0]),
    "bilinear": lambda x, w: F.bilinear(x, x, w[None]),
    "cdist": torch.cdist,
    "softmax": lambda x, w: F.softmax(x, -1) @ w,
}


@pytest.mark.parametrize("name", MIXED)
def test_autocast_reconciles_mixed_dtypes_wherever_it_does_on_one_device(device, name):
    function, x, w = MIXED[name], torch.randn(6, 4, device=device).bfloat16(), torch.randn(4, 4, device=device)
    sharded = sl.shard(x, "<dp: S(0)>", sl.Mesh.simulated({"dp": 2}, device=device))
    with torch.autocast(device, torch.bfloat16):
        try:
            expected = function(x, w)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                sl.shard_fn(lambda x, w: function(x, w))(sharded, w)
        else:
            torch.testing.assert_close(sl.shard_fn(lambda x, w: function(x, w))(sharded, w).full(), expected)
