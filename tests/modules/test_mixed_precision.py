"""`param_dtype` and `grad_reduce_dtype` beside FSDP2's mixed precision, and what autocast sends."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardlang as sl
from tests.modules.models import INPUTS, TENSOR_PARALLEL, batch, build, llama, mlp
from tests.reference import randn

BF16, FP32 = torch.bfloat16, torch.float32
ROWS = {"input": "<dp: S(0)>"}


def sent(plan):
    return [(c.phase, c.kind, c.axes, c.bytes) for c in plan.collectives]


def beside_fsdp2(reduce_dtype, microbatches):
    mesh, rank = sl.Mesh.distributed({"dp": 4}), torch.distributed.get_rank()
    ours = sl.parallelize(build(mlp, FP32), None, ROWS, "dp", mesh, param_dtype=BF16, grad_reduce_dtype=reduce_dtype)
    policy = MixedPrecisionPolicy(BF16, reduce_dtype)
    theirs = fully_shard(build(mlp, FP32), mesh=init_device_mesh(mesh.device.type, (4,)), mp_policy=policy)
    for seed in range(microbatches):
        x, is_last = randn(8, 6, seed=seed).detach().float().to(mesh.device), seed == microbatches - 1
        theirs.set_requires_gradient_sync(is_last)
        with torch.enable_grad() if is_last else sl.no_sync():
            got, expected = ours(x), theirs(x.chunk(4)[rank])
            assert got.dtype == BF16 and torch.equal(got.local, expected)
            # FSDP2 averages over the ranks.
            (got.float().square().sum() / 4).backward()
            expected.float().square().sum().backward()
    # Sums in bfloat16 depend on their order.
    tolerance = {"rtol": 1e-6, "atol": 1e-6} if reduce_dtype else {"rtol": 2**-6, "atol": 2**-6}
    for p, q in zip(ours.parameters(), theirs.parameters()):
        assert p.dtype == p.grad.dtype == FP32
        torch.testing.assert_close(p.grad.full(), q.grad.full_tensor(), **tolerance)


@pytest.mark.parametrize(("reduce_dtype", "microbatches"), [(None, 1), (FP32, 1), (FP32, 3)])
def test_results_and_gradients_are_those_of_fsdp2(ranks, reduce_dtype, microbatches):
    ranks.run(beside_fsdp2, reduce_dtype, microbatches)


def planned(dtype, fsdp="dp", autocast=False, **options):
    types = TENSOR_PARALLEL[llama] | {"model.layers.*": "<tp: S(1)> -> <tp: S(1)>"}
    model = sl.parallelize(llama().to(dtype), types, INPUTS, fsdp, sl.Mesh.abstract({"dp": 2, "tp": 2}), **options)
    with torch.autocast("cpu", BF16, enabled=autocast):
        return sl.plan(model, **batch(model), use_cache=False)


def total(plan, phase, kinds, axes):
    return sum(c.bytes for c in plan.collectives if c.phase == phase and c.kind in kinds and c.axes == axes)


@pytest.mark.parametrize("fsdp", [None, "dp"])
def test_only_the_sums_of_weights_gradients_are_wider_than_with_bfloat16_weights(fsdp):
    narrow, mixed = planned(BF16, fsdp), planned(FP32, fsdp, param_dtype=BF16)
    wide = planned(FP32, fsdp, param_dtype=BF16, grad_reduce_dtype=FP32)
    for plan, width in ((mixed, 1), (wide, 2)):
        assert total(plan, "forward", "all_gather", ("dp",)) == total(narrow, "forward", "all_gather", ("dp",))
        sums = "backward", ("all_reduce", "reduce_scatter"), ("dp",)
        assert total(plan, *sums) == width * total(narrow, *sums) > 0
        activations = "backward", ("reduce_scatter", "all_gather"), ("tp",)
        assert total(plan, *activations) == total(narrow, *activations) > 0
        assert len(plan.collectives) <= len(narrow.collectives)


@pytest.mark.parametrize("fsdp", [None, "dp"])
def test_a_sum_in_float32_keeps_a_small_term(fsdp):
    mesh, options = sl.Mesh.simulated({"dp": 2}), {"param_dtype": BF16, "grad_reduce_dtype": FP32}
    model = sl.parallelize(nn.Linear(2, 2), None, ROWS, fsdp, mesh, **options)
    model(torch.tensor([[1.0, 1.0], [2.0**-12, 0]])).sum().backward()
    assert model.weight.grad.full().tolist() == [[1 + 2.0**-12, 1]] * 2


def test_a_module_sees_its_parameters_and_arguments_in_param_dtype_and_its_buffers_as_they_are():
    class Looks(nn.Linear):
        def forward(self, x, ids):
            with torch.no_grad():
                scale = self.weight.abs().max()
            assert (x.dtype, ids.dtype, self.table.dtype) == (BF16, torch.int64, FP32)
            assert self.weight.dtype == next(self.parameters()).dtype == BF16
            return super().forward(x) * scale

    model = Looks(2, 2)
    model.register_buffer("table", torch.ones(2))
    sl.parallelize(model, fsdp="dp", mesh=sl.Mesh.simulated({"dp": 2}), param_dtype=BF16)
    model(torch.ones(2, 2), torch.arange(2)).sum().backward()
    assert model.weight.grad.dtype == FP32 and model.state_dict()["weight"].dtype == FP32


def test_in_a_function_an_activations_gradient_keeps_its_dtype():
    def layer(x, up, down, gain):
        return (x * (1 + gain) @ up).relu() @ down.T

    mesh, types = sl.Mesh.abstract({"dp": 2, "tp": 2}), ["<dp: S(0)>", "<tp: S(1)>", "<tp: S(1)>", "<>"]
    shapes = (8, 4), (4, 6), (4, 6), (4,)
    args = sl.shard([torch.ones(shape, dtype=BF16, requires_grad=True) for shape in shapes], types, mesh)
    plain, wide = (sl.shard_fn(layer, grad_reduce_dtype=dtype).plan(*args) for dtype in (None, FP32))
    for axis, width in (("dp", 2), ("tp", 1)):
        sums = "backward", "all_reduce", (axis,)
        assert total(wide, *sums) == width * total(plain, *sums) > 0


@pytest.mark.parametrize("gathered", ["<>", "<tp: R>"], ids=["by the rules", "by a type"])
def test_sequence_parallelism_under_autocast_gathers_once_for_q_k_and_v(gathered):
    def project(x, q, k, v):
        x = sl.reshard(x.sin(), gathered)
        return F.linear(x, q) * F.linear(x, k) + F.linear(x, v)

    mesh, fn, types = sl.Mesh.simulated({"tp": 2}), sl.shard_fn(project), ["<tp: S(1)>", *["<tp: S(0)>"] * 3]
    wholes = [randn(*shape, seed=seed).detach().float() for seed, shape in enumerate([(2, 4, 8), *[(8, 8)] * 3])]
    narrow = sl.shard([x.to(BF16).requires_grad_() for x in wholes], types, mesh)
    args = sl.shard([x.requires_grad_() for x in wholes], types, mesh)
    with torch.autocast("cpu", BF16):
        plan, got, expected = fn.plan(*args), fn(*args).full(), project(*wholes)
    assert sent(plan) == sent(fn.plan(*narrow))
    assert [c.kind for c in plan.collectives] == ["all_gather", "reduce_scatter"]
    torch.testing.assert_close(got, expected)
    (got.sum() + expected.sum()).backward()
    for x, leaf in zip(args, wholes):
        assert (x.grad.full() - leaf.grad).norm() < 2**-7 * leaf.grad.norm()


def test_under_autocast_a_llama_sends_only_what_it_uses_in_float32_wider():
    autocast, narrow = planned(FP32, None, autocast=True), planned(BF16, None)
    along_tp = [[c for c in p.collectives if c.axes == ("tp",) and c.kind != "all_reduce"] for p in (autocast, narrow)]
    wider = [a.reason for a, b in zip(*along_tp, strict=True) if a.bytes != b.bytes]
    # The embedding's result, and its gradient.
    assert len(wider) == 2 and all("the input of model.layers.0" in reason for reason in wider)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda mesh: sl.parallelize(mlp(), mesh=mesh, param_dtype="bf16"), "param_dtype must be"),
        (lambda mesh: sl.parallelize(mlp(), mesh=mesh, grad_reduce_dtype=torch.int8), "grad_reduce_dtype must be"),
        (lambda mesh: sl.shard_module(mlp(), mesh=mesh, param_dtype=BF16), "sl.parallelize only"),
        (lambda mesh: sl.shard_fn(torch.sin, remat={}), "sl.parallelize only"),
    ],
)
def test_a_bad_option_is_refused(make, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        make(sl.Mesh.simulated({"dp": 2}))
