"""A tensor that a function makes at the size of the batch exists only in parts."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from shardlang.planning.alias_analysis import local_bytes
from shardlang.testing import check


def written(x, w):
    out = torch.zeros(len(x), 3, 4, dtype=x.dtype)
    out[:, 0] = w[0]
    out[:, 1] = x[:, 1]
    return out


def lengths_to_mask(x, w):
    """As in wav2vec2."""
    mask = torch.zeros(len(x), 3, dtype=x.dtype)
    mask[torch.arange(len(x)), x.argmax(1)[:, 0]] = 1
    return x * mask.flip(1).cumsum(1)[..., None] @ w


def chosen_rows_written(x, w):
    """As in Informer."""
    out, chosen = x.clone(), x[..., 0].topk(2).indices
    out[torch.arange(len(x))[:, None], chosen] = x[:, :2] @ w
    return out.index_put((torch.arange(len(x)), chosen[:, 0]), w[0], accumulate=True)


def queries(x, w):
    """As in DETR, whose learnt queries attend to each other before they meet the image."""
    q = w[None, :3].repeat(len(x), 1, 1)
    heads = F.linear(q, w).view(len(x), 3, 2, 2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
    return F.layer_norm(q + mixed, [4]) * x


def sine_positions(x, w):
    """As in Deformable DETR, which adds a learnt embedding to those that it computes from a mask."""
    steps = torch.ones(len(x), 3, dtype=x.dtype).cumsum(1)
    return x + ((steps[..., None] / torch.arange(1, 5)).sin() + w[0])


MADE = {
    "sine positions": sine_positions,
    "factory": lambda x, w: x + torch.ones(len(x), 3, 4, dtype=x.dtype).cumsum(1) @ w,
    "new_full": lambda x, w: x * (w.new_full((len(x), 3, 4), 2.0) + w[0]),
    "expand": lambda x, w: torch.cat([w[0].expand(len(x), 1, -1), x], 1),
    "broadcast_to": lambda x, w: x + w[:3].broadcast_to(x.shape).sin(),
    "repeat": lambda x, w: x + F.embedding(torch.arange(3).repeat(len(x), 1), w),
    "tile": lambda x, w: x + w[:3].tile(len(x), 1, 1).exp(),
    "repeat_interleave": lambda x, w: x + w[None, :3].repeat_interleave(len(x), 0),
    "merged by repeat": lambda x, w: x.flatten(0, 1) * w[:3].repeat(len(x), 1),
    "merged by reshape": lambda x, w: x.flatten(0, 1) * w[:3].expand(len(x), 3, 4).reshape(-1, 4),
    "chunks": lambda x, w: sum(part * x[..., :2] for part in w[:3].expand(len(x), -1, -1).chunk(2, -1)),
    "written in place": written,
    "queries": queries,
    "arange": lambda x, w: x @ w * torch.arange(5, 5 - 2 * len(x), -2)[:, None, None].expand(-1, 3, 4),
    "lengths to mask": lengths_to_mask,
    "chosen rows written": chosen_rows_written,
}
DRAWN = {
    "noise": lambda x, w: x + torch.randn(x.shape, dtype=x.dtype) @ w,
    "dropout": lambda x, w: x + F.dropout(w[:3].expand(len(x), 3, 4)),
}


def sharded(function, x_type="<dp: S(0)>", w_type="<dp: I>", **options):
    @sl.shard_fn(**options)
    def f(x: x_type, w: w_type):
        return function(x, w)

    return f


def arguments(rows):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(rows, 3, 4), (4, 4)]]


def largest_tensor(f, mesh, rows):
    with sl.Mesh.abstract(mesh):
        x, w = arguments(rows)
        graph = f.plan(sl.shard(x, f"<{', '.join(f'{a}: S(0)' for a in mesh if a != 'tp')}>"), w).graph
    return max(local_bytes(value) for node in (*graph.constants, *graph.nodes) for value in node.outputs)


@pytest.mark.parametrize("name", [*MADE, *DRAWN])
def test_no_tensor_grows_with_the_number_of_ranks(name):
    f = sharded((MADE | DRAWN)[name])
    assert largest_tensor(f, {"dp": 64}, 128) == largest_tensor(f, {"dp": 2}, 4)


@pytest.mark.parametrize("name", MADE)
@pytest.mark.parametrize("rows", [6, 4], ids=["even", "an empty shard"])
def test_values_and_gradients_are_those_of_one_device(name, rows):
    check(sharded(MADE[name]), *arguments(rows), mesh=sl.Mesh.simulated({"dp": 3}))


@pytest.mark.parametrize("x_type", ["<dp: S(0), cp: S(0)>", "<dp: S(0), cp: S(1)>"])
@pytest.mark.parametrize("name", ["factory", "merged by repeat", "queries"])
def test_beside_other_splits(name, x_type):
    f = sharded(MADE[name], x_type, "<tp: S(0)>")
    check(f, *arguments(4), mesh=sl.Mesh.simulated({"dp": 2, "cp": 2, "tp": 2}))


def test_the_slice_passes_the_collectives_of_another_axis():
    f = sharded(lambda x, w: x + F.linear(F.linear(w[0].expand(x.shape), w).relu(), w.T).tanh(), w_type="<tp: S(0)>")
    assert largest_tensor(f, {"dp": 64, "tp": 2}, 128) == largest_tensor(f, {"dp": 2, "tp": 2}, 4)
    check(f, *arguments(4), mesh=sl.Mesh.simulated({"dp": 2, "tp": 2}))


def on_ranks_with_an_empty_shard(mesh):
    for name in ("queries", "arange", "lengths to mask"):
        x, w = arguments(6)
        with mesh:
            out = sharded(MADE[name])(x, w).full()
        expected = MADE[name](x, w)
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), [x, w]) for y in (out, expected)))
    check(sharded(reference_points), *arguments(6), mesh=mesh)


def test_on_both_backends(on_four):
    on_four(on_ranks_with_an_empty_shard)


def reference_points(x, w):
    """As in Conditional DETR, which returns a small part of what it computes from its queries."""
    points = F.linear(F.linear(w[:3].expand(len(x), 3, 4), w.repeat(64, 1)).tanh(), w[:1].repeat(1, 64)).sigmoid()
    return x * points.cos(), points.transpose(0, 1), x * points.sum(0)


def test_a_value_with_a_gradient_is_gathered_for_the_readers_that_need_it_whole():
    f = sharded(reference_points)
    assert largest_tensor(f, {"dp": 64}, 128) == largest_tensor(f, {"dp": 2}, 4)
    for rows in (6, 4):
        check(f, *arguments(rows), mesh=sl.Mesh.simulated({"dp": 3}))
    with sl.Mesh.simulated({"dp": 2}):
        assert f(*arguments(4))[1].type == sl.Type("<dp: I>")


def test_a_draw_that_is_also_used_whole_is_one_draw():
    def noisy(x, w):
        noise = torch.randn(x.shape, dtype=x.dtype)
        return x + noise.sin(), noise

    x, w = arguments(4)
    with sl.Mesh.simulated({"dp": 2}):
        out, noise = sharded(noisy)(x, w)
    torch.testing.assert_close(out.full(), x + noise.full().sin())


def test_ranks_draw_different_parts():
    x, w = arguments(4)
    with sl.Mesh.simulated({"dp": 2}):
        first, second = sharded(lambda x, w: x * 0 + torch.rand(x.shape))(x, w).full().chunk(2)
    assert not first.equal(second)


def test_a_computation_on_a_whole_argument_stays_whole():
    f = sharded(lambda x, w: sl.reshard(F.linear(x * torch.ones(x.shape), w), "<dp: S(0)>"), "<dp: I>")
    with sl.Mesh.abstract({"dp": 2}):
        assert [c.kind for c in f.plan(*arguments(4)).collectives] == ["all_gather"]
