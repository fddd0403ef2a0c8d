"""`torch.vmap` inside a function has one device's values and gradients, and its batch stays split."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, vmap

import shardlang as sl
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})
ROWS = torch.arange(15).view(5, 3) % 4, "<dp: S(0)>"


def batch(*shape, type="<dp: S(0)>", seed=0):
    """Five examples, so the chunks are uneven."""
    return randn(5, *shape, seed=seed), type


def written_in_place(x):
    y = x * 2
    row = y[1]
    y[0] = 1
    y.mul_(x)
    return y + row * row.requires_grad


def attention(q, k, mask=None):
    return F.scaled_dot_product_attention(q, k, k, None if mask is None else mask > -1, is_causal=mask is None)


BOTH = "<dp: S(0), tp: S(1)>"
CASES = {
    "elementwise": (vmap(torch.sin), batch(3)),
    "nested": (vmap(vmap(lambda x: x.softmax(0) * x.sum())), batch(3, 4, type=BOTH)),
    "nested matmul": (vmap(vmap(torch.matmul)), batch(3, 4, 2, type=BOTH), batch(3, 2, 2, type=BOTH)),
    "in_dims": (vmap(lambda x: x.cumsum(0), in_dims=1, out_dims=2), (randn(3, 5, 4), "<dp: S(1)>")),
    "ensemble": (vmap(lambda w, x: F.linear(x, w), (0, None)), batch(6, 4), (randn(4, 4), "<tp: S(0)>")),
    "norm": (vmap(lambda x, g: F.layer_norm(x, (4,), g), (0, None)), batch(3, 4), (randn(4), "<>")),
    "loss": (vmap(lambda x, y: F.cross_entropy(x, y)), batch(3, 4), ROWS),
    "index": (vmap(lambda x, i: x[:, i] + x[i[0] % 3, :3]), batch(3, 4), ROWS),
    "in place": (vmap(written_in_place), batch(3, 4)),
    "attention": (vmap(lambda q, k: attention(q, k)), *[batch(1, 2, 3, 4, type="<dp: S(0), tp: S(2)>")] * 2),
    "attention, uneven": (vmap(attention, (0, None, 0)), batch(2, 2, 3, 4), (randn(2, 2, 6, 4), "<>"), batch(3, 6)),
    "attention, nested": (
        vmap(vmap(attention, (0, None, None)), (1, 0, None)),
        (randn(2, 4, 2, 1, 3, 4), "<dp: S(1), tp: S(0)>"),
        (randn(4, 2, 1, 6, 4), "<dp: S(0)>"),
        (randn(3, 6), "<>"),
    ),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", CASES)
def test_a_split_batch_needs_no_collective(name):
    function, *pairs = CASES[name]
    result, plan = agrees(function, MESH, *pairs)
    assert result.type["dp"].kind == "S" and not kinds(plan, "forward") and not plan.fallbacks


def mlp(x, up, down):
    return vmap(lambda row: F.linear(F.gelu(F.linear(row, up)), down))(x)


def check_tensor_parallelism(kind):
    mesh = getattr(sl.Mesh, kind)({"dp": 2, "tp": 2})
    _, plan = agrees(mlp, mesh, batch(3, 4), (randn(6, 4), "<tp: S(0)>"), (randn(4, 6), "<tp: S(1)>"))
    assert kinds(plan, "forward") == ["all_reduce"]


def test_weights_may_be_split_on_another_axis():
    check_tensor_parallelism("simulated")


def test_weights_may_be_split_on_another_axis_of_real_ranks(ranks):
    ranks.run(check_tensor_parallelism, "distributed")


def test_types_count_the_dimensions_of_one_example():
    seen = []

    @sl.shard_fn
    def inner(x: "<tp: S(0)>"):
        seen.append(sl.typeof(x))
        return sl.reshard(x * 2, "<tp: S(-1)>")

    with MESH:
        result = sl.shard_fn(vmap(inner, in_dims=1, out_dims=1))(sl.shard(randn(2, 5, 4), "<dp: S(1)>"))
    assert seen[0] == sl.Type("<tp: S(0)>") and result.type == sl.Type("<dp: S(1), tp: S(2)>")
    torch.testing.assert_close(result.full(), randn(2, 5, 4) * 2)


def test_named_collectives_act_on_each_example():
    def example(x):
        return sl.all_gather(x, "tp", dim=0) * sl.all_reduce(x.sum(), "tp")

    fn = sl.shard_fn(lambda x: vmap(example)(x), in_types=["<tp: V>"])
    x, whole = sl.shard(randn(5, 4, 3), "<dp: S(0), tp: S(1)>", MESH), randn(5, 4, 3)
    result, expected = fn(x), whole * whole.sum((1, 2), keepdim=True)
    result.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close((result.full(), x.grad.full()), (expected, whole.grad))


def test_a_module_under_vmap_keeps_its_types():
    class PerExample(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()

        def forward(self, x):
            return vmap(self.layers)(x).square().sum()

    reference = PerExample()
    types = {"layers.0.*": "<tp: S(0)>", "layers.2.weight": "<tp: S(1)>", "layers.1": "<tp: S(1)> -> <tp: S(1)>"}
    model = sl.parallelize(copy.deepcopy(reference), types, inputs={"x": "<dp: S(0)>"}, fsdp="dp", mesh=MESH)
    for module in (model, reference):
        module(randn(4, 3, 4).detach()).backward()
    torch.testing.assert_close([p.grad.full() for p in model.parameters()], [p.grad for p in reference.parameters()])


@pytest.mark.parametrize("randomness, rows", [("same", 1), ("different", 4)])
def test_randomness_is_honoured_across_ranks(randomness, rows):
    fn = sl.shard_fn(vmap(lambda x: F.dropout(x, 0.5), randomness=randomness))
    assert len(fn(sl.shard(torch.ones(4, 64), "<dp: S(0)>", MESH)).full().unique(dim=0)) == rows


@pytest.mark.parametrize(
    "example, message",
    [
        (lambda x: sl.reshard(x, "<tp: S(1)>"), "one example of torch.vmap, which has 1 dim"),
        (lambda x: sl.reinterpret(x, "<dp: V>"), "Make the batch V before"),
    ],
)
def test_a_type_that_fits_no_example_is_refused(example, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_fn(vmap(example))(sl.shard(randn(4, 2), "<dp: S(0)>", MESH))


def test_a_matrix_that_cannot_be_inverted_raises_as_on_one_device():
    agrees(vmap(torch.linalg.inv), MESH, batch(3, 3))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        sl.shard_fn(vmap(torch.linalg.inv))(sl.shard(torch.zeros(1, 2, 2), "<dp: S(0)>", MESH))


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_a_custom_function_keeps_its_backward_under_vmap():
    @sl.shard_fn
    def f(x: "<dp: S(0)>", w):
        return torch.vmap(lambda row: Reversed.apply(row) * Reversed.apply(w))(x)

    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(4, 3), (3,)])
    sl.testing.check(f, x, w, mesh=sl.Mesh.simulated({"dp": 2}))
