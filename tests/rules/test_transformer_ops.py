"""The ops of a transformer, under every layout of their operands."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from tests.reference import agrees, kinds, randn, without_a_rule

IDS = torch.tensor([[0, 6, 3], [3, 1, 5]])
TARGETS = torch.tensor([6, -100, 0, 3, 3])
attention = F.scaled_dot_product_attention

OPS = {
    "broadcast": (lambda a, b: (a * b - 2 / b).tanh(), (4, 1, 3), (5, 1)),
    "views": (lambda x: x.permute(2, 0, 1).unsqueeze(1).expand(-1, 2, -1, -1).transpose(0, 3).squeeze(), (2, 1, 5)),
    "slices": (lambda x: torch.cat([x[1:, ::2], x[:2, 3:]]).split([3, 2])[1] + x[0, :3], (4, 6)),
    "stack": (lambda a, b: torch.stack([a, b], 1).unbind(0)[1], (3, 4), (3, 4)),
    "reductions": (lambda x: x.sum(0) + x.mean((0, 1)) + x.amin(0) + x.max() + x.logsumexp(0) + x.var(0), (5, 3)),
    "ties": (lambda x: (x.round() + x - x.detach()).amax(0), (7, 2)),
    "matmul": (lambda a, b: a @ b, (2, 1, 3, 5), (4, 5, 2)),
    "linear": (lambda x, w, b: F.linear(x, w, b), (2, 3, 5), (4, 5), (4,)),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w, beta=2, alpha=3), (4,), (3, 5), (5, 4)),
    "einsum": (lambda a, b, c: torch.einsum("...ij,jk,kl->...li", a, b, c), (2, 3, 4), (4, 5), (5, 2)),
    "trace": (lambda a: torch.einsum("iij->j", a), (3, 3, 4)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (5,), w, b), (3, 5), (5,), (5,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (5,), w), (3, 5), (5,)),
    "softmax": (lambda x: x.softmax(0) + x.log_softmax(1), (5, 4)),
    "causal": (lambda q, k: attention(q, k, k * 2, is_causal=True, enable_gqa=True), (2, 6, 5, 2), (2, 3, 5, 2)),
    "groups": (lambda q, k: attention(q, k, k * 2, enable_gqa=True), (1, 6, 3, 2), (1, 2, 4, 2)),
    "masked": (lambda q, m: attention(q, q * 2, q * 3, m), (2, 3, 4, 2), (1, 4, 4)),
    "embedding": (lambda w, ids: F.embedding(ids, w, padding_idx=3), (7, 4), IDS),
    "cross_entropy": (lambda x, t: F.cross_entropy(x, t), (5, 7), TARGETS),
    "weighted": (lambda x, t, w: F.cross_entropy(x, t, w.detach().abs(), label_smoothing=0.1), (5, 7), TARGETS, (7,)),
    "soft_targets": (lambda x, t: F.cross_entropy(x, t.softmax(1), reduction="none"), (2, 5, 3), (2, 5, 3)),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_is_right_under_every_layout_without_the_fallback(name):
    function, *specs = OPS[name]
    args = [spec if isinstance(spec, torch.Tensor) else randn(*spec, seed=i) for i, spec in enumerate(specs)]
    options = [["I", "R", "P", *(f"S({d})" for d in range(arg.ndim))] for arg in args]
    layouts = list(itertools.product(*options))
    for layout in layouts[:: 1 + len(layouts) // 40 * 2]:
        _, plan = agrees(function, sl.Mesh.simulated({"a": 3}), *((x, f"a: {p}") for x, p in zip(args, layout)))
        assert not without_a_rule(plan)


@st.composite
def factorings(draw, primes):
    shape = [1] * draw(st.integers(1, 4))
    for prime in primes:
        shape[draw(st.integers(0, len(shape) - 1))] *= prime
    return shape


@settings(max_examples=300)
@given(st.data())
def test_any_reshape_is_right(data):
    primes = data.draw(st.lists(st.sampled_from([2, 2, 3, 5]), max_size=5))
    old, new = data.draw(factorings(primes)), data.draw(factorings(primes))
    mesh = sl.Mesh.simulated({axis: data.draw(st.integers(1, 3)) for axis in "ab"})
    blocks = st.sampled_from(["1", "1", "2", "(2, 1)"])
    splits = [f"{axis}: S({data.draw(st.integers(0, len(old) - 1))}, blocks={data.draw(blocks)})" for axis in "ba"]
    try:
        agrees(lambda x: x.reshape(new), mesh, (randn(*old), ", ".join(splits)))
    except sl.ShardTypeError as error:
        assert "do not divide" in str(error)


@pytest.mark.parametrize(
    ("function", "shape", "type", "result"),
    [
        (lambda x: x.view(3, 4, 2), (3, 8), "S(1)", "S(1)"),
        (lambda x: x.view(3, 4), (3, 2, 2), "S(2)", "S(1, blocks=2)"),
        (lambda x: x.view(5, 6), (5, 2, 3), "S(0)", "S(0)"),
        (lambda x: x[:, 8:], (2, 12), "S(1, blocks=(4, 1, 1))", "S(1, blocks=2)"),
        (lambda x: torch.cat([x, x, x]), (4,), "S(0)", "S(0, blocks=3)"),
    ],
)
def test_a_view_that_keeps_each_ranks_elements_is_free(function, shape, type, result):
    y, plan = agrees(function, sl.Mesh.simulated({"a": 2}), (randn(*shape), f"a: {type}"))
    assert (str(y.type["a"]), kinds(plan, "forward")) == (result, [])


def test_an_index_beyond_a_split_table_raises_as_on_one_device():
    table = sl.shard(randn(7, 2), "a: S(0)", sl.Mesh.simulated({"a": 2}))
    for index in (7, -1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            sl.shard_fn(lambda table, ids: F.embedding(ids, table))(table, torch.tensor([index]))


def test_a_grouped_product_of_experts_is_traced_in_float32():
    x, experts, ends = randn(8, 8).float(), randn(2, 8, 4).float(), torch.tensor([3, 8], dtype=torch.int32)
    with sl.Mesh.simulated({"dp": 2}):
        result = sl.shard_fn(F.grouped_mm)(sl.shard(x, "<dp: S(0)>"), experts, offs=ends)
    torch.testing.assert_close(result.full(), torch.cat([x[:3] @ experts[0], x[3:] @ experts[1]]))
