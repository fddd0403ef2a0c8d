"""A module's writes into its buffers and arguments reach the caller's tensors, as on one device, and copy nothing."""

import copy
import itertools
import types

import pytest
import torch
import transformers
from torch import nn

import shardlang as sl
from shardlang.cache.updates import _overlap
from tests.modules.models import TENSOR_PARALLEL, build, llama

MESH = sl.Mesh.simulated({"dp": 4})
LENGTH = 256
HEADS = "<dp: S(1)>"


def viewed_twice(cache, new, at):
    cache[1, :, 2:5][:, 1] = new
    cache[0].index_add_(1, at, new[:, None])


def reads_old_contents(cache, new, at):
    old = cache.sum()
    cache[:, :, at] = new[:, None]
    return old


def shifted(cache, new, at):
    cache[:, :, 1:3] = cache[:, :, :2].clone()
    cache[:, :, 0] = new


def returns_a_step_on_the_way(cache, new, at):
    step = cache + 1
    torch.mul(step, 2, out=cache)
    return step


def flattened(cache, new, at):
    cache.view(2, 4, -1).index_copy_(2, at, new[None, :, :1].expand(2, 4, 1))


IN_PLACE = {
    "index_copy_": lambda cache, new, at: cache.index_copy_(2, at, new.expand(2, 4, 3)[:, :, None]).sum(2),
    "slice": lambda cache, new, at: cache[:, :, 3:4].copy_(new[:, None]),
    "scatter_": lambda cache, new, at: cache.scatter_(2, at.expand(2, 4, 1, 3), 0.5).mul_(2)[..., :2, :].clone(),
    **{write.__name__: write for write in (viewed_twice, reads_old_contents, shifted, flattened)},
}
WRITES = IN_PLACE | {
    "returns a step on the way": returns_a_step_on_the_way,
    "transposed": lambda cache, new, at: cache.copy_(cache.flip(0)).transpose(0, 3).add_(1).sum(),
    "along the split": lambda cache, new, at: cache.index_fill_(1, at % 4, 7).sum(),
}


class Decoder(nn.Module):
    def __init__(self, write, cache=None):
        super().__init__()
        self.write, self.scale = write, nn.Parameter(torch.full((4, 3), 2.0))
        self.register_buffer("cache", cache)

    def forward(self, x, at, given=None):
        cache = self.cache if given is None else getattr(given, "keys", given)
        result = self.write(cache, (x * self.scale).detach(), at)
        return cache.sum(2) * self.scale, result


class Holder:
    def __init__(self, keys):
        self.keys = keys


def whole(x):
    return x.full() if isinstance(x, sl.Sharded) else x


def decoders(mesh, write, kept_in, type=HEADS, **options):
    """For one device and for the mesh: a function of one step, its module, and the cache."""
    cache = torch.randn(2, 4, LENGTH, 3, generator=torch.Generator().manual_seed(0))
    plain = Decoder(write, cache if kept_in == "buffer" else None)
    layouts = {"scale": "<dp: S(0)>" if type else "<>"} | ({"cache": type or "<>"} if kept_in == "buffer" else {})
    ours = sl.parallelize(copy.deepcopy(plain), layouts, mesh=mesh, **options)
    caches = cache, ours.cache if kept_in == "buffer" else sl.shard(cache, type, mesh) if type else cache.clone()
    for module, own in zip((plain, ours), caches):
        given = {"buffer": None, "argument": own, "object": Holder(own)}[kept_in]
        yield types.SimpleNamespace(module=module, cache=own, given=given)


def step(decoder, index, function=None):
    arguments = torch.full((4, 3), index + 1.0), torch.tensor([index]), decoder.given
    return function(decoder.module, *arguments) if function else decoder.module(*arguments)


def check_write(mesh, name, kept_in, type=HEADS, **options):
    plain, ours = decoders(mesh, WRITES[name], kept_in, type, **options)
    with torch.no_grad():
        earlier = []
        for index in range(3):
            earlier.append([step(decoder, index) for decoder in (ours, plain)])
            got, expected = earlier[-1]
            torch.testing.assert_close([whole(ours.cache), *map(whole, got)], [plain.cache, *expected])
        if name not in IN_PLACE:
            torch.testing.assert_close(whole(earlier[0][0][1]), earlier[0][1][1])
            return
        # A plan's peak counts the arguments, so a second cache would double it.
        assert step(ours, 0, sl.plan).peak_bytes < 1.2 * plain.cache.nbytes / (4 if type else 1)


@pytest.mark.parametrize("name, kept_in", [*zip(WRITES, itertools.cycle(["buffer", "argument", "object"]))])
def test_a_write_reaches_the_callers_tensor(name, kept_in):
    check_write(MESH, name, kept_in)
    check_write(MESH, name, "argument", type=None)


def check_on_a_rank():
    for kept_in, type in [("buffer", HEADS), ("object", HEADS), ("argument", None)]:
        check_write(sl.Mesh.distributed({"dp": 4}), "viewed_twice", kept_in, type)


def test_a_write_reaches_the_callers_tensor_on_real_ranks(ranks):
    ranks.run(check_on_a_rank)


def test_a_write_reaches_the_callers_tensor_when_compiled():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        check_write(MESH, "viewed_twice", "object", compile=True)


@pytest.mark.parametrize("kept_in", ["buffer", "argument", "object"])
def test_backward_sees_the_contents_that_its_own_call_saw(kept_in):
    def write(cache, new, at):
        return cache.index_fill_(2, at, 5)[0, :, 0]

    plain, ours = decoders(MESH, write, kept_in)
    weight = sl.shard(torch.ones(4, 3), "<dp: S(0)>", MESH)
    ours.module.register_forward_hook(lambda module, args, result: result[0] * weight)
    losses = [step(ours, index).sum() for index in (1, 0)]
    sum(losses).backward()
    sum(step(plain, index)[0].sum() for index in (1, 0)).backward()
    torch.testing.assert_close(
        [ours.module.scale.grad.full(), whole(ours.cache)], [plain.module.scale.grad, plain.cache]
    )


class Counter(nn.Module):
    def forward(self, count, other):
        before = other.double()
        count += 1
        return before, other * 1


def test_a_tensor_that_is_passed_twice_is_one_tensor():
    counter, count = sl.parallelize(Counter(), mesh=MESH), torch.zeros(2)
    assert [x.tolist() for x in counter(count, torch.zeros(2))] == [[0, 0], [0, 0]]
    assert [x.tolist() for x in counter(count, count)] == [[1, 1], [2, 2]] and count.tolist() == [2, 2]


def test_parts_of_one_tensor_may_be_written_unless_they_overlap():
    counter, both = sl.parallelize(Counter(), mesh=MESH), torch.zeros(3, 2)
    counter(both[:, 0], both[:, 1])
    with pytest.raises(sl.ShardTypeError, match="shares its memory with"):
        counter(both[:2, 0], both[1:, 0])
    assert both.tolist() == [[1, 0]] * 3
    split = sl.shard(both, "<dp: S(0)>", MESH)
    counter(split[1:], torch.zeros(2))
    assert split.full().tolist() == [[1, 0], [2, 1], [2, 1]]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def test_an_argument_may_not_overlap_a_tensor_from_outside():
    table = torch.ones(2, 2)
    module = sl.parallelize(Calls(lambda row, x: row.add_(x) * table), mesh=MESH)
    with pytest.raises(sl.ShardTypeError, match="shares its memory with"):
        module(table[0], torch.ones(2))


@pytest.mark.parametrize("others", [(), (torch.ones(1),)])
@pytest.mark.parametrize("view_or_copy", [torch.Tensor.contiguous, torch.flatten, lambda x: x.reshape(-1)])
def test_a_write_that_one_device_would_make_in_a_copy_does_not_reach_the_caller(view_or_copy, others):
    module, labels = sl.parallelize(Calls(lambda x, *_: view_or_copy(x).add_(1) * 2), mesh=MESH), torch.zeros(3, 3)
    with pytest.raises(sl.ShardTypeError, match="is not contiguous"):
        module(labels[:, 1:], *others)
    assert not labels.any()
    module(labels[1:], *others)
    assert labels[:, 0].tolist() == [0, 1, 1]
    sl.parallelize(Calls(lambda x, *_: view_or_copy(x.add_(1)) * 2), mesh=MESH)(labels[:, 1:], *others)
    assert labels[0].tolist() == [0, 1, 1]


def writes_the_copy(view_or_copy):
    return lambda x, *_: (view_or_copy(x).add_(1), x * 1)[1]


@pytest.mark.parametrize("others", [(), (torch.ones(1),)])
@pytest.mark.parametrize(
    "function",
    [
        writes_the_copy(lambda x: x.T.view(-1)),
        writes_the_copy(lambda x: x.T[1:].reshape(-1)),
        writes_the_copy(lambda x: x.T.contiguous()),
        writes_the_copy(lambda x: x.view_as(x).T.flatten()),
        lambda x, *_: (x.T.reshape(-1), x.add_(1))[0] * 1,
    ],
)
def test_a_write_that_one_device_would_make_through_a_view_is_not_lost(function, others):
    columns = torch.zeros(3, 2).T
    assert function(columns.clone(), *others).any()
    with pytest.raises(sl.ShardTypeError, match="is not contiguous"):
        sl.parallelize(Calls(function), mesh=MESH)(columns, *others)
    assert not columns.any()


def test_a_write_into_a_copy_is_allowed_whatever_the_strides_if_one_device_copies_too():
    function = sl.shard_fn(writes_the_copy(lambda x: x.transpose(1, 2).contiguous()))
    with MESH:
        for x in (torch.zeros(2, 3, 4), torch.zeros(4, 3, 2).permute(2, 1, 0), torch.zeros(2, 3, 5)[..., :4]):
            assert not function(x).full().any()
        with pytest.raises(sl.ShardTypeError, match="is not contiguous"):
            function(torch.zeros(2, 4, 3).transpose(1, 2))


def test_the_strides_of_a_tensor_from_outside_count_too():
    table = torch.zeros(3, 2).T
    with MESH, pytest.raises(sl.ShardTypeError, match="is not contiguous"):
        sl.shard_fn(lambda x: table.T.reshape(-1).add_(x) + table.sum())(torch.ones(1))


def test_overlap_is_never_missed():
    numbers, cuts = torch.arange(24).view(2, 3, 4), [0, 1, slice(None), slice(1, 3), slice(0, None, 2)]
    views = [numbers[index] for index in itertools.product(cuts, repeat=3)][::3]
    for a, b in itertools.product(views, repeat=2):
        meet = bool(set(a.flatten().tolist()) & set(b.flatten().tolist()))
        assert _overlap(a, b) == meet or (not meet and (a.shape, a.stride()) != (b.shape, b.stride()))


def test_an_argument_with_a_gradient_is_not_updated():
    count = torch.zeros(2, requires_grad=True) * 1
    with pytest.raises(sl.ShardTypeError, match="updates an argument with a value that has a gradient"):
        sl.parallelize(Counter(), mesh=MESH)(count, torch.zeros(2))


def test_the_static_cache_of_transformers_is_not_copied():
    model = sl.parallelize(build(llama).eval(), TENSOR_PARALLEL[llama], mesh=sl.Mesh.simulated({"tp": 2}))
    cache, token = transformers.StaticCache(model.config, max_cache_len=16), torch.tensor([[3]])
    with torch.no_grad():
        model(token, past_key_values=cache)
        keys = cache.layers[0].keys
        model(token, past_key_values=cache)
        code = sl.plan(model, token, past_key_values=cache).code
    assert cache.layers[0].keys is keys and keys.full()[:, :, 1].any() and cache.get_seq_length() == 2
    assert "index_copy_in_place(" in code and "index_copy(" not in code
