"""In-place updates, through views too, and what shares memory with what."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 3})
TYPES = ["<dp: S(0), tp: S(1)>", "<tp: S(0)>", "<dp: P, tp: R>"]

VIEWS = {
    "slice": lambda y: y[1:],
    "strided slice": lambda y: y[..., ::2],
    "select": lambda y: y[-1][None],
    "transpose": lambda y: y.transpose(0, -1),
    "T": lambda y: y.T,
    "mT": lambda y: y.mT,
    "permute": lambda y: y[None].permute(2, 0, -2).squeeze(1),
    "movedim": lambda y: y.movedim(0, -1),
    "reshape": lambda y: y.reshape(1, -1),
    "chunk": lambda y: y.chunk(2, -1)[-1],
    "split": lambda y: y.split(2)[-1],
    "unbind": lambda y: y.unbind(-1)[-1][None],
    "narrow": lambda y: y.narrow(-1, -1, 1),
    "diagonal": lambda y: y.diagonal()[None],
    "expand": lambda y: y.expand(2, -1, -1)[1],
    "unfold": lambda y: y.unfold(0, min(2, len(y)), 1)[-1],
    "contiguous": lambda y: y.contiguous(),
    "to": lambda y: y.to(torch.float64),
    "reshard": lambda y: sl.reshard(y, "<tp: S(-1)>") if sl.axis_size("tp") > 1 else y,
}
WRITES = {
    "zero_": lambda v, w: v.zero_(),
    "add_": lambda v, w: v.add_(w.sum(), alpha=2),
    "mul_": lambda v, w: v.mul_(3),
    "copy_": lambda v, w: v.copy_(w[0, 0]),
    "fill_": lambda v, w: v.fill_(w.mean()),
    "setitem": lambda v, w: v.__setitem__(0, w[1, 1]),
    "index": lambda v, w: v.__setitem__([0], 2.0),
    "mask": lambda v, w: v.__setitem__(v > 0, -1.0),
    "clamp_": lambda v, w: v.clamp_(-0.5, 0.5),
    "no_grad": lambda v, w: torch.no_grad()(v.add_)(1),
    "detached": lambda v, w: v.detach().mul_(2),
}


def test_zeroing_rows_of_a_split_clone_zeroes_them():
    def zero_rows(x):
        y = x.clone()
        y[:2].zero_()
        return y

    result, _ = agrees(zero_rows, MESH, (randn(5, 4), "<tp: S(0)>"))
    assert result.full()[:2].count_nonzero() == 0


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(list(VIEWS)), st.sampled_from([*WRITES, None])), max_size=4),
    st.sampled_from(TYPES),
)
def test_any_chain_of_views_and_writes_is_as_on_one_device(steps, type):
    def program(x, w):
        alive = [x + 1]
        for source, view, write in steps:
            alive.append(VIEWS[view](alive[source % len(alive)]))
            if write:
                WRITES[write](alive[-1], w)
        return torch.cat([tensor.flatten() for tensor in alive]) + w.sum()

    # One device cannot write into one of several views that an op returns, if gradients are on.
    several = any(view in ("chunk", "split", "unbind") for _, view, _ in steps)
    x, w = (t.detach().requires_grad_(not several) for t in (randn(5, 4), randn(2, 3)))
    agrees(program, MESH, (x, type), (w, "<dp: S(1)>"))


@pytest.mark.parametrize("view", ["chunk", "narrow", "unbind", "permute", "slice"])
def test_a_write_along_a_whole_dimension_moves_nothing(view):
    def program(x):
        y = x.clone()
        VIEWS[view](y.T if view == "slice" else y).add_(1)
        return y

    _, plan = agrees(program, MESH, (randn(6, 4).detach(), "<tp: S(0)>"))
    assert kinds(plan, "forward") == []


def with_out(x):
    total, (values, order) = torch.empty(4, dtype=x.dtype), (torch.empty(0, dtype=t) for t in (x.dtype, torch.int64))
    torch.sum(x.detach(), 0, out=total)
    torch.sort(x.detach(), 1, out=(values, order))
    torch.add(x.detach()[0], 1, out=values[1])
    return x * total + values * order


def with_a_factorys_out(x):
    steps = torch.arange(0.1, 0.45, 0.1, out=torch.empty(4, dtype=x.dtype))
    return x @ torch.nn.init.eye_(torch.empty(4, 4, dtype=x.dtype)) * steps


def with_wider_out(x):
    total = torch.empty((), dtype=torch.float64)
    torch.sum(torch.cat([x.detach().flatten(), torch.tensor([3e4])]).half(), 0, out=total)
    return x * total


def with_new_shapes(x):
    y = x * 2
    row = y[0]
    assert y.unsqueeze_(0) is y and y.transpose_(1, 2).shape == (1, 4, 5)
    y[0, 1].add_(1)
    return y.squeeze_(0).t_() + row


def with_detach_(x):
    y = x * 2
    z = y * 3
    y.detach_()
    return y * x + z


def with_operators(x):
    y = x * 1
    alias = y
    y += x
    y /= 2
    flags = x > 0
    flags &= x < 1
    flags |= x < -1
    return alias * flags


def with_a_buffer_that_gains_a_gradient(x):
    buffer = torch.zeros(6, 4, dtype=x.dtype)
    early = buffer[1:3]
    buffer[1:] = x
    return early * 2


def with_lists(x):
    ys = [x * 2, x[0] * 3]
    torch._foreach_mul_(ys, 2.0)
    return ys[0] + ys[1]


def with_a_narrower_target(x):
    y = x.float()
    y.add_(x)
    y.gt_(0.3)
    return (y.detach() * x).double()


def with_a_diagonal(x):
    return (x * 2).fill_diagonal_(7)


def with_scatters(x):
    y, index = x * 2, torch.tensor([4, 0, 0])
    y.index_add_(0, index, x[:3])
    y.scatter_add_(1, index[None] % 4, x[:1, :3])
    y.masked_fill_(x > 1, 0)
    y[index[:2], 1] += x[0, 0]
    return F.relu(y, inplace=True)


def with_data(x):
    counts = torch.zeros(5, 4, dtype=x.dtype)
    counts.data.add_(x.data)
    return x * counts + x.data


def with_an_idle_write(x):
    return F.dropout(x, 0.5, training=False, inplace=True) * 2


def with_running_statistics(x):
    mean, var = torch.zeros(4, dtype=x.dtype), torch.ones(4, dtype=x.dtype)
    return F.batch_norm(x, mean, var, training=True) + mean * var


def with_memory_formats(x):
    y = x.view(1, 5, 2, 2).contiguous(memory_format=torch.channels_last) * 2
    copy, view = y.reshape(-1), y.permute(0, 2, 3, 1).reshape(-1)
    assert not y.is_contiguous() and y.stride(1) == 1
    copy.add_(1)
    view.mul_(3)
    return y.flatten() + copy


def with_a_position(x):
    y, at = x * 2, x[0].argmax()
    column = y[:, at]
    y[1:, at] = x[0, 0]
    y[..., None, at].add_(1)
    return y + column[:, None] + y[at, at - 4]


@pytest.mark.parametrize("type", TYPES[:2])
@pytest.mark.parametrize("function", [f for name, f in list(globals().items()) if name.startswith("with_")])
def test_an_update_is_as_on_one_device(function, type):
    agrees(function, MESH, (randn(5, 4), type))


def test_a_nested_function_writes_into_its_callers_intermediate():
    @sl.shard_fn
    def double_(y: "<tp: S(1)>"):
        y.mul_(2)

    def outer(x):
        y = x + 1
        double_(y) if sl.axis_size("tp") > 1 else y.mul_(2)
        return y

    agrees(outer, MESH, (randn(5, 4), "<tp: S(0)>"))


def test_a_piece_may_be_written_into_a_whole_buffer():
    @sl.shard_fn
    def one_hot(x: "<tp: V>") -> "<tp: V>":
        buffer = torch.zeros(3)
        buffer[sl.axis_index("tp")] = x.sum()
        return buffer

    pieces = one_hot(sl.shard(torch.tensor([1.0, 2, 3]), "<tp: S(0)>", sl.Mesh.simulated({"tp": 3}))).shards
    assert torch.equal(torch.stack(pieces), torch.diag(torch.tensor([1.0, 2, 3])))


def test_writing_into_a_result_changes_no_argument_no_other_result_and_no_later_call():
    @sl.shard_fn
    def copies(x):
        y = x.clone()
        return y, y.clone(), x + 0, torch.empty_like(x).copy_(x), torch.tensor([1.0, 2]), torch.ones(2)

    mesh = sl.Mesh.simulated({"tp": 2})
    x = sl.shard(torch.ones(4), "<tp: S(0)>", mesh)
    for _ in range(2):
        results = copies(x)
        before = [result.full().clone() for result in results]
        for result in results:
            result.shards[0].add_(1)
        assert [r.shards[0].tolist() for r in results] == [(b[:2] + 1).tolist() for b in before]
        assert [b[0] for b in before] == [1] * 6 and x.full().tolist() == [1] * 4


OUTSIDE = torch.zeros(4)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.add_(1), "writes into the argument x"),
        (lambda x: x.detach()[0].zero_(), "writes into the argument x"),
        (lambda x: x.data.mul_(2), "writes into the argument x"),
        (lambda x: x.to(torch.float64).mul_(2), "writes into the argument x"),
        (lambda x: sl.reshard(x, "<tp: I>").mul_(2), "writes into the argument x"),
        (lambda x: torch.neg(x.detach(), out=x.detach()), "writes into the argument x"),
        (lambda x: x.unsqueeze_(0), "changes the argument x"),
        (lambda x: x.detach_(), "changes the argument x"),
        (lambda x: OUTSIDE.add_(1), "a tensor from outside"),
        (lambda x: OUTSIDE[:2].fill_(1), "a tensor from outside"),
        (lambda x: OUTSIDE.requires_grad_(), "a tensor from outside"),
        (lambda x: F.batch_norm(x.float(), OUTSIDE, OUTSIDE, training=True), "a tensor from outside"),
        (lambda x: F.embedding(torch.tensor([0]), x, max_norm=1.0), "writes into the argument x"),
        (lambda x: (x * 2).data.clamp_(0), r"\.data"),
        (lambda x: (mask := torch.ones(4), x * mask, mask.data.zero_()), r"\.data"),
        (lambda x: torch.from_numpy(numpy.ones(2)).add_(1), "NumPy array"),
        (lambda x: (array := numpy.ones(2), torch.tensor(array), array.fill(0))[1], "NumPy array is changed"),
        (lambda x: (x * 2).detach().add_(x), "detached"),
        (lambda x: (x[0] * 2).expand(3, 4).add_(1), "expanded"),
        (lambda x: (x * 2).unfold(0, 2, 1).add_(1), "unfolded"),
        (lambda x: (x * 2).detach().view(torch.int64).add_(1), "this kind of view"),
        (lambda x: (x * 2).detach().resize_(3), "resize_"),
        (lambda x: x.long().add_(0.5), "writes torch.float"),
        (lambda x: (x[0] * 2).add_(x), "shape"),
    ],
)
def test_a_write_that_cannot_be_honoured_is_refused_at_its_line(function, message):
    x = sl.shard(randn(5, 4), "<tp: S(0)>", MESH)
    with pytest.raises(sl.ShardTypeError, match=message) as caught:
        sl.shard_fn(function)(x)
    assert "test_functionalize.py" in str(caught.value) and not OUTSIDE.any() and not OUTSIDE.requires_grad


def test_pieces_that_are_overwritten_with_a_whole_value_stay_pieces():
    @sl.shard_fn
    def total(x: "<dp: V>", w):
        return sl.all_reduce(x.clone().copy_(w), "dp")

    x = sl.shard(torch.zeros(4), "<dp: S(0)>", sl.Mesh.simulated({"dp": 2}))
    assert total(x, torch.tensor([1.0, 2.0])).full().tolist() == [2, 4]
