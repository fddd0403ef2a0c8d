"""Ordinary tensor code on `Sharded` values, outside any `shard_fn`, means what it means on one device."""

import copy
import gc
import io
import math
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize

import shardlang as sl
from tests.eager.support import compare, matrix, on_both
from tests.ranks import counting


def arithmetic(x, y):
    return 2 - x * y / 3, x**2, 2**y, -x // 0.7, (x > 0) & ~(y > 0), x + torch.arange(6), torch.arange(6) - y, 1 / y


def products_and_reductions(x, y):
    return x @ y.T, x.sum(), y.mean(0), x.norm(), x.max(), x.max(1), torch.max(x, y), x.std(), x.argmax()


def functions_written_in_python(x, y):
    return F.cross_entropy(x, torch.tensor([1, 2, 3, 4, 5])), F.layer_norm(y, [6]), F.relu(x), x.split(2), list(y)


def indexing(x, y):
    return x[1], x[:, 2:5], x[-1, 2], y[torch.tensor([4, 0])], y[None, ..., ::2], x[y[0].argmin() % 5]


def slices_that_end_at_a_tensor(x, y):
    n = (x > 0).sum() % 3 + 1
    rows, plain = x[:n], torch.arange(9)[:n]
    n += 1
    y[0, n:] = 0
    x.add_(1)
    return rows, plain, x[:n]


def shapes_that_depend_on_values(x, y):
    return x[y > 0], (x > 0).nonzero(), x.round().unique(), torch.where(y > 0), torch.masked_select(y, x < 0)


def questions(x, y):
    return torch.equal(x, y), torch.equal(x, x.clone()), torch.allclose(x, x + 1e-12), bool((x > 9).any()), len(x)


def a_difference_on_one_rank(x, y):
    z = x.clone()
    z[4, 5] += 1
    return torch.equal(x, z), x.equal(z), torch.allclose(x, z)


def conversions_like_another_tensor(x, y):
    return torch.tensor(2.0).type_as(x), x.sum().float().to(x), torch.ones(5, 6).to(y), x.float().to(y)


def writes_to_the_bits(x, y):
    x.view(torch.int64).bitwise_and_(-(2**48))
    y.view(torch.int32)[:, ::2].zero_()


def removing_a_parametrization(x, y):
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(x.clone())
    parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
    return parametrize.remove_parametrizations(layer, "weight").weight


def metadata(x, y):
    return x.size(), x.numel(), x.dim(), x.stride(), x.T.is_contiguous(), x.element_size(), x.is_floating_point()


def numbers(x, y):
    rounded = x.mul(8).round()
    return rounded.tolist(), rounded.cpu().numpy().tolist(), numpy.asarray(y.cpu()).shape, int(y.round().sum())


def conversions(x, y):
    return y.to(torch.float32), y.type(torch.int64), y.long().type_as(x), x.to(x.dtype) is x, y.type() == x.type()


def factories(x, y):
    return torch.zeros_like(x), torch.full_like(y, 3), x.new_ones(2, 3), y.new_tensor([1.5]), torch.as_tensor(x) is x


def writes(x, y):
    x.add_(y, alpha=0.5).mul_(torch.tensor(2.0)).clamp_(min=-1)
    y.copy_(matrix(2)).addcmul_(x, x, value=2)
    y -= x.sum(0)
    x /= y.norm()
    F.relu(x, inplace=True)


def writes_by_index(x, y):
    x[1:4, 0] = y[0, :3]
    x[torch.tensor([0, 4])] = 7
    y[x > 0] = -1
    y.index_fill_(1, torch.tensor([5]), 3).masked_fill_(x < -1, 2)


def writes_through_views(x, y):
    x.data[2:4].zero_()
    x.view(-1)[3:20:4].add_(1)
    x.T[1].mul_(2)
    y.diagonal().fill_(4)
    for row in y:
        row[5] += 1
    y.chunk(2, 1)[0].detach().neg_()
    position = torch.tensor(1)
    row = x[position]
    position += 1
    row.sub_(9)


def writes_through_complex_views(x, y):
    z = torch.complex(x, y)
    torch.view_as_real(z).mul_(2)
    z.imag[1] += 1
    torch.view_as_complex(y.view(5, 3, 2)).mul_(1j)
    return z


def views_see_later_writes(x, y):
    row, corner, flat, data = x[1], x[1:4][:, :2].T, y.view(-1), y.data
    x.mul_(3)
    before = row.clone()
    y.data.add_(1)
    corner.add_(1)
    return before, row, corner, flat, data


def copies_of_aliases_are_aliases(x, y):
    first, second = copy.deepcopy([x.data, x.data])
    row = first[1]
    second.add_(1)
    return row


def copies_stay_apart(x, y):
    copies = [x.T.reshape(-1), x.T.contiguous(), y.clone(), y[[0, 1]], y.to(y.dtype, copy=True), copy.deepcopy(x)]
    for each in copies:
        each.add_(1)
    return copies


def writes_into_plain_tensors(x, y):
    total, table = torch.zeros((), dtype=x.dtype), torch.zeros(2, 6, dtype=x.dtype)
    total += x.sum()
    table[1] = y[4]
    table[0].copy_(x[0])
    return total, table, type(total) is type(table) is torch.Tensor


def out_arguments(x, y):
    empty = y.new_empty(0)
    return torch.mul(x, y, out=x) is x, torch.sum(y, 0, out=empty), empty


def shapes_changed_in_place(x, y):
    x.data.t_()[1].zero_()
    x[1:3].unsqueeze_(0).squeeze_().add_(1)
    z = y.clone()
    row, data = z[1], z.data
    z.t_().unsqueeze_(0).mul_(2)
    row.add_(1)
    return x.clone().unsqueeze_(0), z, row, data


def assigning_data(x, y):
    x.data = y.data * 2
    y.data = matrix(3).float()
    z = x.clone()
    z.data = x[:2].clone()
    return z


def lists_of_tensors(x, y):
    plain = matrix(2)
    torch._foreach_add_([x, y, plain], [y, y.clone(), x], alpha=2)
    torch._foreach_addcmul_([y], [y], [y], [0.5])
    squares = torch._foreach_mul([y, y[0]], [y, x[1]])
    return plain, squares, torch._foreach_norm([x, y]), torch._foreach_norm([y, y[:, 0].clone(), y.sum()], math.inf)


PROGRAMS = [
    arithmetic,
    products_and_reductions,
    functions_written_in_python,
    indexing,
    slices_that_end_at_a_tensor,
    shapes_that_depend_on_values,
    questions,
    a_difference_on_one_rank,
    conversions_like_another_tensor,
    writes_to_the_bits,
    removing_a_parametrization,
    metadata,
    numbers,
    conversions,
    factories,
    writes,
    writes_by_index,
    writes_through_views,
    writes_through_complex_views,
    views_see_later_writes,
    copies_of_aliases_are_aliases,
    copies_stay_apart,
    writes_into_plain_tensors,
    out_arguments,
    shapes_changed_in_place,
    assigning_data,
    lists_of_tensors,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_tensor_code_equals_one_device(ranks, program):
    on_both(ranks, compare, program)


def check_equality(mesh):
    x, y = sl.shard(matrix(0), "<a: S(0)>"), sl.shard(matrix(0), "<a: S(1)>")
    others = [y, x.clone(), x[0], x.T, sl.shard(matrix(0), "<b: P>"), None, "x"]
    with counting() as calls:
        assert x in [*others, x] and x not in others and [*others, x].index(x) == len(others) and {x: 1}[x]
        assert x != y
    assert not calls
    same = x == y
    y.zero_()
    assert same.full().all() and (x != y).full().all() and (x == x[0]).sum().item() == 6
    assert x.sum() == x.clone().sum()


def test_equality_is_elementwise_and_a_search_in_a_list_is_by_identity(ranks):
    on_both(ranks, check_equality)


def check_arithmetic_sends_nothing(mesh):
    split, pending = sl.shard(matrix(0), "<a: S(0), b: R>"), sl.shard(matrix(0), "<a: P>")
    with counting() as calls:
        results = [(2 - split) * split / 3, -pending + pending * 2, pending / 4, split.sqrt(), pending.T]
        assert "[5, 6]" in repr(split)
    assert not calls
    assert [x.type for x in results] == [split.type, pending.type, pending.type, split.type, pending.type]


def test_arithmetic_that_needs_no_collective_sends_nothing_and_keeps_its_type(ranks):
    on_both(ranks, check_arithmetic_sends_nothing)


@pytest.mark.parametrize("kind", ["<a: I>", "<a: S(0)>"])
def test_the_strides_of_a_shard_do_not_decide_what_is_a_view(kind):
    x = sl.from_local([torch.zeros(3, 2).T for _ in range(2)], kind, sl.Mesh.simulated({"a": 2}))
    x.contiguous().view(-1).add_(1)
    x.reshape(-1).add_(1)
    assert x.is_contiguous() and x.full().eq(2).all()


def test_an_op_that_reads_values_frees_its_operands_without_the_garbage_collector():
    x = sl.shard(matrix(0), "<a: S(0)>", sl.Mesh.simulated({"a": 2}))
    shard = weakref.ref(x.shards[0])
    gc.disable()
    try:
        x.nonzero()
        del x
        assert shard() is None
    finally:
        gc.enable()


def test_a_number_that_changes_causes_no_trace(monkeypatch):
    mesh = sl.Mesh.simulated({"a": 2})
    x, y = sl.shard(matrix(0), "<a: S(0)>", mesh), sl.shard(matrix(0), "<a: S(1)>", mesh)
    monkeypatch.setattr("shardlang.eager.dispatch.traced", None)
    x.add_(x * 0.1, alpha=0.2).add_(y, alpha=0.3).lerp_(matrix(1), 0.4)
    torch.testing.assert_close(x.full(), (matrix(0) * 1.32).lerp(matrix(1), 0.4))


def test_simulated_ranks_that_were_given_one_tensor_are_each_written_once():
    mesh = sl.Mesh.simulated({"a": 4})
    x, pieces = sl.from_local([torch.ones(2)] * 4, "<a: I>", mesh), sl.from_local([torch.ones(2)] * 4, "<a: V>", mesh)
    with torch.inference_mode():
        x.detach()
    data = x.data
    x.add_(1)
    torch._foreach_add_([data], 1)
    pieces.add_(sl.from_local([torch.tensor(float(rank)) for rank in range(4)], "<a: V>", mesh))
    assert [s.tolist() for s in x.shards] == [[3, 3]] * 4 and [s[0].item() for s in pieces.shards] == [1, 2, 3, 4]


def test_ops_on_ragged_pieces_run_piece_by_piece():
    pieces = [torch.arange(-1.0, n) for n in (1, 3)]
    x = sl.from_local(pieces, "<a: V>", sl.Mesh.simulated({"a": 2}))
    for op in (lambda t: t.exp() * 2, lambda t: t.sum(), lambda t: t[t > 0], lambda t: t.flip(0)):
        torch.testing.assert_close(op(x).shards, [op(piece) for piece in pieces])
    for question in (len, torch.numel, torch.Tensor.size):
        with pytest.raises(sl.ShardTypeError, match="differ in shape"):
            question(x)
    with pytest.raises(sl.ShardTypeError, match="into one that all ranks share"):
        sl.shard(torch.zeros(()), "<>", x.mesh).add_(x.sum())


def check_memory_is_refused(mesh):
    x = sl.shard(matrix(0), "<a: S(0)>")
    for use in (torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__):
        with pytest.raises(sl.ShardTypeError, match="one block of memory"):
            use(x)
    with pytest.raises(ValueError, match="read-only"):
        x.cpu().numpy()[0] = 1
    with pytest.raises(sl.ShardTypeError, match="plain tensor cannot be set"):
        matrix(0).data = x
    with pytest.raises(sl.ShardTypeError, match="all_reduce cannot take a Sharded"):
        torch.distributed.all_reduce(x)
    corner = x[4, 5]
    x.add_(1)
    with pytest.raises(sl.ShardTypeError, match="has changed since"):
        corner.item()
    assert "[]" in repr(corner) and corner.full().item() == matrix(0)[4, 5] + 1


def test_what_would_lose_a_write_or_communicate_unseen_is_refused(ranks):
    on_both(ranks, check_memory_is_refused)


def reloaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def check_pickling():
    mesh = sl.Mesh.distributed({"a": 4})
    with pytest.raises(sl.ShardTypeError, match="cannot be pickled"):
        reloaded(sl.shard(matrix(0), "<a: S(0)>", mesh))
    torch.testing.assert_close(reloaded(sl.shard(matrix(0), "<a: I>", mesh)), matrix(0))


def test_real_ranks_pickle_a_whole_value_and_refuse_a_split_one(ranks):
    ranks.run(check_pickling)


@pytest.mark.parametrize("copied", [reloaded, copy.deepcopy])
def test_a_copy_of_a_parameter_is_a_parameter_on_the_same_mesh(copied):
    x = torch.nn.Parameter(sl.shard(matrix(0), "<a: S(0)>", sl.Mesh.simulated({"a": 2})))
    y = copied(x)
    (x * y).sum().backward()
    assert isinstance(y, torch.nn.Parameter) and y.type == x.type == reloaded(x.type) and y.is_leaf
    torch.testing.assert_close(y.grad.full(), matrix(0))


def test_a_module_moves_and_casts_its_sharded_parameters_in_place():
    layer = torch.nn.Linear(6, 5, dtype=torch.float64)
    expected = layer.weight.detach().float()
    weight = layer.weight = torch.nn.Parameter(sl.shard(layer.weight, "<a: S(0)>", sl.Mesh.simulated({"a": 2})))
    layer.float()(torch.ones(6)).sum().backward()
    assert layer.weight is weight and weight.grad.dtype == torch.float32
    torch.testing.assert_close(weight.full(), expected)
    assert layer.to("meta").weight.is_meta and not layer.to_empty(device="cpu").weight.shards[1].is_meta
    assert layer.weight.requires_grad and layer.weight.shape == (5, 6)
