"""One trace serves many sizes, and gives one device's values and gradients at each of them."""

import contextlib
import copy
import functools
import json
import math
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.modules.models import INPUTS, assert_same_gradients, batch, bert, build, checkpointed, llama, traces
from tests.modules.test_parallelism import KINDS, types_for
from tests.ops.sizes import SYMBOLIC, sweep_sizes
from tests.reference import randn

pytestmark = pytest.mark.filterwarnings("ignore:.*has been traced 8 times")

TP = sl.Mesh.simulated({"tp": 2})
WIDTH = 6
# Among them are the sizes of the other dimensions, and sizes that leave a rank one row or none.
LENGTHS = (8, 10, 14, 9, 13, 4, WIDTH, 3, 2, 1, 0, 12)


def sent(plan):
    return [(c.kind, c.axes, c.phase, c.bytes) for c in plan.collectives]


def assert_right_at(lengths, function, mesh=TP, type="<tp: I>", **options):
    """Calls `function(x, w)` with an `x` of each length. Returns how many traces that took."""
    make = functools.partial(sl.shard_fn, function, **options)
    fn = make()
    for length in lengths:
        wholes = randn(4, length, WIDTH), randn(WIDTH, WIDTH)
        args = sl.shard(wholes[0], type, mesh), sl.shard(wholes[1], "<tp: S(0)>", mesh)
        result, expected = fn(*args).full(), function(*wholes)
        torch.testing.assert_close(result, expected, rtol=1e-10, atol=1e-10, equal_nan=True)
        for side in (result, expected):
            side.sin().sum().backward()
        gradients = [None if arg.grad is None else arg.grad.full() for arg in args]
        torch.testing.assert_close(gradients, [x.grad for x in wholes], rtol=1e-10, atol=1e-10, equal_nan=True)
        assert sent(fn.plan(*args)) == sent(make().plan(*args))
    return fn._traces


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.save_for_backward(x)
        ctx.count = count
        return (x**3).sum(2) / count

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient.unsqueeze(2) / ctx.count, None


class OnMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().cpu().numpy()).to(x.device)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


sl.register_rule(OnMemory, "... -> ...")


def attention(x, w):
    rows, length, _ = x.shape
    heads = F.linear(x, w).view(rows, length, 2, 3).transpose(1, 2)
    mask = x.new_ones(length, length, dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).reshape(rows, length, WIDTH)


def written_through_views(x, w):
    y = F.linear(x, w)
    y[:, 1:] *= 2
    y.transpose(0, 1).contiguous().add_(1)  # This is a copy, unless the length is below 2.
    y.flatten(0, 1).mul_(3)
    return y


SYMBOLIC_PROGRAMS = {
    "attention": attention,
    "a mean": lambda x, w: F.linear(x, w).mean(1),
    "a size as a number": lambda x, w: x @ w * (x.size(1) + 1) / (x.numel() + 1) + torch.tensor(x.shape[1]),
    "positions": lambda x, w: x @ w + torch.arange(x.shape[1])[:, None],
    "a shift": lambda x, w: F.pad(x[:, 1:], (0, 0, 0, 1)) @ w,
    "a checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).softmax(1), x, use_reentrant=False),
    "norms": lambda x, w: F.rms_norm(F.layer_norm(x, x.shape[-1:]), x.shape[-1:], w[0], 0.1),
    "writes through views": written_through_views,
    "an autograd.Function": lambda x, w: Cubed.apply(x @ w, x.shape[1] + 1),
    "a kernel with a rule": lambda x, w: OnMemory.apply(x @ w),
    "a read of a constant": lambda x, w: x @ w if (torch.arange(x.shape[1]) >= 0).all() else x,
    "a test for int": lambda x, w: x @ w if isinstance(x.shape[1], int) else x,
}


@pytest.mark.parametrize("type", ["<tp: I>", "<tp: S(1)>"])
@pytest.mark.parametrize("name", SYMBOLIC_PROGRAMS)
def test_a_trace_serves_its_class_of_sizes_and_all_other_sizes_are_right_too(name, type):
    function = SYMBOLIC_PROGRAMS[name]
    assert assert_right_at((8, 10, 14, 20), function, type=type) == 2
    assert_right_at(LENGTHS, function, type=type)


def test_a_split_length_takes_one_trace_if_the_axis_divides_it_and_one_if_not():
    assert assert_right_at(range(13, 25), attention, sl.Mesh.simulated({"tp": 3}), "<tp: S(1)>") == 3


def test_a_flattened_batch_of_split_sequences_stays_split_at_every_batch_size():
    def function(x, w):
        return F.linear(x.flatten(0, 1), w).tanh().view(x.shape) * x.flatten(0, 1).softmax(1).sum()

    make = functools.partial(sl.shard_fn, function, in_types=("<tp: S(1)>", "<tp: I>"))
    fn, w, counts = make(), randn(WIDTH, WIDTH), []
    for shape in [(3, 8), (4, 10), (5, 12), (7, 4), (2, 6), (3, 7), (6, 9), (1, 8), (2, 1), (0, 4)]:
        x = randn(*shape, WIDTH)
        with TP:
            got, expected = fn(x, w).full(), function(x, w)
            assert sent(fn.plan(x, w)) == sent(make().plan(x, w))
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), (x, w))) for y in (got, expected)))
        counts.append(fn._traces)
    assert counts[:7] == [1, 2, 2, 2, 2, 3, 3]


def test_a_branch_on_a_size_takes_one_trace_for_each_side():
    def function(x, w):
        return x @ w if x.shape[1] < 10 else -x[:, : min(x.shape[1], 12)] @ w

    assert assert_right_at((5, 7, 9, 10, 11, 3, 13, 20, 8), function) == 4


NUMBERS = (int, float)


def _is_number(n):
    return type(n) in NUMBERS


def _catches_type_errors(x, w):
    try:
        return x @ w * len(json.dumps(x.shape[1]))
    except TypeError:
        return x @ w


def _swallows_errors(x, w):
    try:
        return x.unfold(1, 7, 1).sum(-1) @ w
    except RuntimeError:
        return x @ w


def _in_a_closure(x, w):
    length = x.shape[1]

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * length)

    return Scaled.apply(x) @ w


NEEDS_NUMBERS = {
    "a loop": lambda x, w: sum(x[:, i] * i for i in range(x.shape[1])) @ w,
    "len": lambda x, w: x @ w * len(x[0]),
    "a float": lambda x, w: x @ w / math.sqrt(x.shape[1]),
    "a dict": lambda x, w: x @ w * {8: 2, 5: 3}.get(x.shape[1], 1),
    "a set of shapes": lambda x, w: x @ w * len({x.shape[1:], w.shape}),
    "text": lambda x, w: x @ w * len(f"{x.shape}"),
    "NumPy": lambda x, w: x @ w + torch.from_numpy(numpy.arange(x.shape[1]))[:, None],
    "JSON": lambda x, w: x @ w * len(json.dumps(x.shape[1])),
    "the exact type": lambda x, w: x @ w if type(x.shape[1]) is int else x,
    "a read of a constant": lambda x, w: x @ w * float(torch.arange(x.shape[1]).double().sum()),
    "the type of a number": lambda x, w: x @ w if type(x.shape[1]) is type(1) else x,  # noqa: UP003
    "the name of the type": lambda x, w: x @ w if type(x.shape[1]).__name__ == "int" else x,
    "a table of types": lambda x, w: x @ w if _is_number(x.shape[1]) else x,
    "a test for SymInt": lambda x, w: x if isinstance(x.shape[1], torch.SymInt) else x @ w,
    "an error of C code": _catches_type_errors,
    "a caught error": _swallows_errors,
    "a closure of an autograd.Function": _in_a_closure,
}


@pytest.mark.parametrize("name", NEEDS_NUMBERS)
def test_code_that_needs_the_number_is_right_at_every_size(name):
    assert_right_at((8, 10, 5, WIDTH, 10, 12), NEEDS_NUMBERS[name])


def test_the_warning_names_the_line_that_pins_a_size():
    @sl.shard_fn
    def f(x):
        y = x + 1
        return y / math.sqrt(x.shape[0])

    with pytest.warns(UserWarning, match=r"value of x.shape\[0\]:\n.*return y / math.sqrt") as caught:
        for length in range(2, 12):
            f(sl.shard(torch.ones(length), "<tp: I>", TP))
    assert len(caught) == 1


def test_integers_are_symbolic_and_come_back_as_integers():
    @sl.shard_fn
    def f(x, start, options):
        return x[start : start + 2] * options["scale"], start + 2, x[start:].shape

    x = torch.arange(9.0)
    with TP:
        for start, scale in [(2, 3), (3, 5), (4, -1), (2, 0), (5, 1)]:
            result, stop, shape = f(x, start, {"scale": scale})
            assert result.full().equal(x[start : start + 2] * scale)
            assert (type(stop), stop, shape, type(shape[0])) == (int, start + 2, (9 - start,), int)
        assert f._traces == 2
        assert f(x, -3, {"scale": 2})[0].full().tolist() == [12, 14]


def test_a_size_is_the_same_operand_as_an_int():
    def function(x, ids):
        n, y = x.shape[0], x.clone()
        y[n - 2] = n
        names = (
            "add sub mul true_divide floor_divide remainder fmod pow eq lt clamp_max rsub xlogy float_power copysign"
        )
        results = [getattr(torch, name)(t, n) for name in names.split() for t in (x, ids)]
        results += [n - x, n / x, n // x, n % x, n**x, n > x, ids & n, ids << n, n << ids, ids.roll(n // 2)]
        results += [
            y,
            x[None, n - 1],
            x.expand(2, n)[..., n // 2],
            x.clone().fill_(n),
            x.clone().mul_(n),
            x.where(x > 1, n),
            x.add(x, alpha=n),
        ]
        results += [torch.tensor(x.shape), torch.tensor([n, 0.5]), x.new_tensor([[n]]), torch.full((2,), n)]
        return [*results, torch.vmap(lambda row: row * n + n)(x)]

    fn = sl.shard_fn(function)
    for length in (5, 6, 8, 9):
        x, ids = torch.rand(length) + 0.5, torch.arange(1, length + 1)
        with TP:
            torch.testing.assert_close([y.full() for y in fn(x, ids)], function(x, ids))
    assert fn._traces == 2


def test_sizes_that_have_been_equal_may_part():
    f = sl.shard_fn(lambda x, y: torch.outer(x, y))
    with TP:
        for m, n in [(3, 3), (4, 4), (5, 5), (5, 6), (7, 2), (3, 3), (8, 8)]:
            x, y = torch.randn(m), torch.randn(n)
            assert f(x, y).full().equal(torch.outer(x, y))
    assert f._traces == 3


def test_sizes_that_must_match_still_raise_pytorchs_error():
    f = sl.shard_fn(lambda x, y: x[1:] + y)
    with TP:
        for n in (3, 4, 5):
            f(torch.ones(n + 1), torch.ones(n))
        with pytest.raises(RuntimeError, match=r"broadcast|must match"):
            f(torch.ones(7), torch.ones(4))
        assert f(torch.ones(2), torch.ones(4)).shape == (4,)


def test_a_size_that_is_stored_is_a_plain_int():
    log, state = [], types.SimpleNamespace(length=0)

    def keeps(x):
        state.length = x.shape[0]
        return x

    logging, keeping = sl.shard_fn(lambda x: log.append(x.shape) or x), sl.shard_fn(keeps)
    with TP:
        for length in (3, 4, 5):
            logging(torch.ones(length)), keeping(torch.ones(length))
            assert (type(state.length), state.length) == (int, length)
    assert log == [(3,), (4,)] and type(log[1][0]) is int


def test_a_plan_has_the_sizes_of_its_own_call_and_shows_which_are_symbolic():
    f = sl.shard_fn(lambda x: x.sum(0), in_types=("<tp: S(0)>",))
    with TP:
        assert not f.plan(torch.ones(2, 3)).symbolic_sizes
        f(torch.ones(2, 4)), f(torch.ones(2, 5))
        plan = f.plan(torch.ones(2, 100))
        with sl.record() as records:
            f(torch.ones(2, 100))
    assert plan.symbolic_sizes == {"x.shape[1]": 100}
    assert "Symbolic sizes: x.shape[1] = 100" in str(plan) and "x.shape[1] = 100" in plan._repr_html_()
    assert [c.bytes for c in plan.collectives] == [c.bytes for c in records.collectives] == [400]


def test_backward_runs_at_the_sizes_of_its_own_forward():
    def function(x, w):
        return checkpoint(lambda x: (x @ w).reshape(-1).sin(), x, use_reentrant=False).sum()

    fn, w = sl.shard_fn(function, in_types=("<tp: S(0)>", "<tp: S(0)>")), randn(WIDTH, WIDTH)
    xs = [randn(length, WIDTH) for length in (4, 6, 10, 8)]
    with TP:
        got = torch.autograd.grad(sum(fn(x, w).full() for x in xs), [w, *xs])
    torch.testing.assert_close(got, torch.autograd.grad(sum(function(x, w) for x in xs), [w, *xs]))
    assert fn._traces == 2


@pytest.mark.parametrize(("make", "kind"), [(llama, "all at once"), (bert, "fully sharded")])
def test_a_model_takes_new_batch_sizes_and_lengths_without_a_new_trace(make, kind):
    shape, fsdp, sequence_parallel = KINDS[kind]
    model = checkpointed(build(make))
    reference, mesh = copy.deepcopy(model), sl.Mesh.simulated(shape)
    sharded = sl.shard_module(model, types_for(make, sequence_parallel), INPUTS, fsdp, mesh)
    for step, (rows, length) in enumerate([(6, 8), (12, 16), (18, 12)]):
        arguments = batch(model, rows, length)
        with traces() as made:
            got, expected = sharded(**arguments).loss.full(), reference(**arguments).loss
        assert bool(made) == (step < 2)
        torch.testing.assert_close(got, expected, rtol=2e-6, atol=2e-6)
        got.backward(), expected.backward()
        assert_same_gradients(sharded, reference, 1e-5)


def _ragged_pieces(mesh):
    @sl.shard_fn
    def loss(x: "<dp: V>", w: "<dp: S(0)>"):
        own = F.linear(x, sl.reshard(w, "<dp: R>")).relu().sum() / (x.shape[0] + 1)
        return sl.all_reduce(own, "dp")

    whole = randn(8, WIDTH)
    w = sl.shard(whole, "<dp: S(0)>", mesh)
    # Rank 0 stays on its static trace, and the others trace at different times.
    for step, lengths in enumerate([(4, 4, 4, 4), (4, 5, 4, 0), (4, 7, 3, 1), (4, 2, 9, 6), (4, 8, 5, 3)]):
        pieces = [randn(length, WIDTH, seed=step).detach() for length in lengths]
        own = [pieces[rank] for rank in mesh.backend.ranks]
        with sl.no_sync() if step == 3 else contextlib.nullcontext():
            result = loss(sl.from_local(own if len(own) > 1 else own[0], "<dp: V>", mesh), w).full()
            expected = sum(F.linear(x, whole).relu().sum() / (len(x) + 1) for x in pieces)
            torch.testing.assert_close(result, expected)
            result.backward(), expected.backward()
    torch.testing.assert_close(w.grad.full(), whole.grad)
    assert loss._traces <= 4


def test_ranks_with_traces_from_different_sizes_work_together(on_four):
    on_four(_ragged_pieces)


def test_simulated_ranks_are_compared_at_each_new_size():
    @sl.shard_fn
    def f(x: "<tp: V>", w: "<tp: I>"):
        return w * x.shape[0]

    def call(*lengths):
        return f(sl.from_local([torch.ones(n) for n in lengths], "<tp: V>", TP), torch.ones(2))

    assert [call(n, n).full()[0] for n in (3, 4, 5)] == [3, 4, 5]
    with pytest.raises(sl.ShardTypeError, match="does not come out the same"):
        call(5, 6)


def _differ_at_a_late_call(strict):
    mesh = sl.Mesh.distributed({"dp": 4}, check_ranks=strict or None)
    f = sl.shard_fn(lambda x: sl.all_reduce(x, "dp"), in_types=("<dp: V>",))
    with mesh:
        # No check is due at the sixth call, but its sizes are new.
        for length in (3, 4, 5, 6, 7):
            assert f(torch.ones(length)).full().tolist() == [4] * length
        with pytest.raises(sl.ShardTypeError, match=r"(?s)float32\[8\].*float32\[9\]"):
            f(torch.ones(8 + (mesh.backend.ranks[0] == 2)))
    assert f._traces == 2


@pytest.mark.parametrize("strict", [False, True])
def test_real_ranks_compare_the_numbers_behind_their_symbols(ranks, strict):
    ranks.run(_differ_at_a_late_call, strict)


def test_a_symbolic_trace_is_compiled_once():
    def function(x, w):
        y = checkpoint(lambda x: Cubed.apply(F.linear(x, w), x.shape[1]), x, use_reentrant=False)
        return y + torch.arange(x.shape[1])

    before = counters["stats"]["unique_graphs"]
    assert assert_right_at((8, 10, 14, 20), function, type="<tp: S(1)>", compile=True) == 2
    assert counters["stats"]["unique_graphs"] == before + 2


@pytest.mark.cpu_only("the samples are made on the CPU")
@pytest.mark.parametrize("name", ["cumsum", "nn.functional.avg_pool1d", "topk", "cat", "matmul", "index_select"])
def test_a_slice_of_the_operator_sweep_is_right_at_many_sizes(name):
    assert sweep_sizes(name, count=1) == (SYMBOLIC, "")
