"""Ops whose shapes shardlang gives itself, because PyTorch's meta kernel is missing or describes a GPU."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, requires_grad=dtype == torch.float32)


def ends(x, size):
    return torch.tensor([size // 2, size], dtype=torch.int32, device=x.device)


def ctc(x, reduction):
    lengths = x.new_ones(x.shape[1], dtype=torch.int64)
    return F.ctc_loss(x, lengths[:, None], lengths, lengths, reduction=reduction)


def scaled(a):
    return torch._scaled_mm(a, a.t(), torch.ones(()), torch.ones(()), out_dtype=torch.float32)


# For a size n: a function, and its argument.
CALLS = {
    "grouped 2d by 3d": lambda n: (lambda x: torch._grouped_mm(x[0], x, ends(x, n)), ones(2, n, n)),
    "grouped 3d by 2d": lambda n: (lambda x: torch._grouped_mm(x, x[0], ends(x, n)), ones(2, n, n)),
    "grouped 2d by 2d": lambda n: (lambda x: torch._grouped_mm(x.T, x, ends(x, n)), ones(n, 2 * n)),
    "grouped 3d by 3d": lambda n: (lambda x: torch._grouped_mm(x, x.mT), ones(2, n, 2 * n)),
    "scaled": lambda n: (scaled, ones(n, 2 * n, dtype=torch.float8_e4m3fn)),
    "binomial": lambda n: (lambda x: torch.binomial(x.detach(), x.detach()), ones(n, n)),
    "gamma": lambda n: (torch._standard_gamma, ones(n, n)),
    "ctc": lambda n: (lambda x: ctc(x, "none"), ones(4, n, n)),
    "mean ctc": lambda n: (lambda x: ctc(x, "mean"), ones(4, n, n)),
    "layer norm": lambda n: (
        lambda x: torch.native_layer_norm(x, [n], None, None, 0.1)[1],
        ones(n, n, dtype=torch.bfloat16),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_traced_result_is_like_the_real_one(name):
    function, x = CALLS[name](16)
    result = sl.shard_fn(lambda x: function(x))(sl.shard(x, "<dp: S(1)>", sl.Mesh.simulated({"dp": 2})))
    forms = [(tuple(y.shape), y.dtype, y.requires_grad) for y in (function(x), result, result.full())]
    assert forms[1:] == forms[:-1]


@pytest.mark.parametrize("name", CALLS)
def test_planning_allocates_nothing(name):
    with torch.device("meta"):
        # No machine could hold this: it has over 2**50 elements.
        function, x = CALLS[name](2**25)
    plan = sl.shard_fn(lambda x: function(x)).plan(sl.shard(x, "<dp: S(1)>", sl.Mesh.abstract({"dp": 2})))
    assert plan.code
