"""`sl.local` and the uneven `sl.all_to_all`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardlang as sl

LEARNED = [torch.ones((), requires_grad=True)]


def exchange(x, owners, weight, axis):
    """Each row is multiplied on the rank that owns it. A rank that is sent nothing does nothing."""
    order = owners.argsort(stable=True)
    rows, counts = sl.all_to_all(x[order], axis, counts=owners.bincount(minlength=sl.axis_size(axis)))
    rows = (rows @ weight).tanh() * (1 + int(sl.axis_index(axis))) if len(rows) else torch.zeros_like(rows)
    return sl.all_to_all(rows, axis, counts=counts)[0][order.argsort()]


def dispatch(x, owners, weight, axis="dp"):
    return sl.local(exchange, out_like=x)(x, owners, weight, axis=axis)


def recomputed(*args):
    return checkpoint(dispatch, *args, use_reentrant=False)


def operands(tokens=10, only=None):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, 3, generator=generator).double().requires_grad_() for n in (tokens, 3))
    owners = torch.randint(4, (tokens,), generator=generator)
    return x, owners if only is None else owners.fill_(only), weight


def check_exchanges(mesh):
    for function in (dispatch, recomputed):
        fn = sl.shard_fn(function, in_types=["<dp: V>", "<dp: V>", None])
        for x, owners, weight in (operands(), operands(only=2), operands(tokens=2)):
            got = sl.testing.check(fn, x, owners, weight, mesh=mesh)
            want = ((x @ weight).tanh() * (1 + owners[:, None])).to(mesh.device)
            torch.testing.assert_close(sl.reinterpret(got, "<dp: S(0)>", size=len(x)).full(), want)


def test_rows_travel_with_their_gradients(on_four):
    on_four(check_exchanges)


def check_invalid_counts(mesh):
    @sl.shard_fn
    def miscounted(x: "<dp: V>"):
        def fn(x):
            return sl.all_to_all(x, "dp", counts=[1, 1, 1, 1 + (int(sl.axis_index("dp")) == 2)])[0]

        return sl.local(fn, out_like=x)(x)

    with mesh, pytest.raises(sl.ShardTypeError, match="all_to_all on rank 2 along dp are invalid"):
        miscounted(sl.shard(torch.ones(16), "<dp: S(0)>"))


def test_all_ranks_raise_if_one_miscounts(on_four):
    on_four(check_invalid_counts)


def test_ranks_are_numbered_in_the_order_of_the_axes_named():
    fn = sl.shard_fn(lambda *args: dispatch(*args, ("tp", "dp")), in_types=[*["<dp: V, tp: V>"] * 2, None])
    sl.testing.check(fn, *operands(), mesh=sl.Mesh.simulated({"dp": 2, "tp": 2}))


@pytest.mark.parametrize("compile", [False, True])
def test_the_plan_lists_what_runs_at_an_even_load(compile):
    fn = sl.shard_fn(dispatch, in_types=["<dp: V>", "<dp: V>", None], compile=compile)
    x, _, weight = operands(tokens=8)
    with sl.Mesh.simulated({"dp": 2}):
        args = [*sl.shard([x, torch.arange(8) % 2], "<dp: S(0)>"), sl.shard(weight, "")]
        sl.testing.check(fn, *args)
        with sl.record() as log:
            y = fn(*args)
            y.backward(y.detach())
        plan = fn.plan(*args)
    listed, ran = ([(c.kind, c.phase, c.bytes, c.reason, c.source) for c in own.collectives] for own in (plan, log))
    assert listed == ran and len(listed) == 7


def test_shapes_and_branches_follow_values_and_results_may_be_pytrees():
    @sl.shard_fn
    def positives(x: "<dp: V>", scale):
        def fn(x):
            found = x[x > 0]
            return {"sum": found.sum() * scale if len(found) > 2 else x.new_zeros(()), "count": (x > 0).sum()}

        like = {"sum": scale, "count": torch.empty((), dtype=torch.int64, device="meta")}
        return sl.local(fn, out_like=like)(x)

    x = torch.tensor([1.0, 2, 3, -1, -2, 3], requires_grad=True)
    got = sl.testing.check(positives, x, torch.tensor(2.0, requires_grad=True), mesh=sl.Mesh.simulated({"dp": 2}))
    assert [[piece.item() for piece in got[key].shards] for key in got] == [[12, 0], [3, 1]]


def test_it_works_on_one_device_and_outside_a_function():
    x, owners, weight = operands(only=0)
    torch.testing.assert_close(dispatch(x, owners, weight), (x @ weight).tanh())
    with sl.Mesh.simulated({"dp": 4}):
        pieces = [sl.reinterpret(sl.shard(t, "<dp: S(0)>"), "<dp: V>") for t in (x, owners)]
        torch.testing.assert_close(torch.cat(dispatch(*pieces, weight).shards), (x @ weight).tanh())


def test_a_split_argument_is_gathered_so_the_result_is_that_of_one_device():
    fn = sl.shard_fn(
        lambda x: sl.local(lambda x: x - x[x > 0].mean(), out_like=lambda x: x)(x), in_types=["<dp: S(0)>"]
    )
    sl.testing.check(fn, operands()[0], mesh=sl.Mesh.simulated({"dp": 2}))


def test_pieces_draw_their_own_numbers_and_replicas_the_same():
    fn = sl.shard_fn(lambda x: sl.local(torch.rand_like, out_like=x)(x), in_types=["<dp: V>"])
    with sl.Mesh.simulated({"dp": 2, "tp": 2}):
        a, b, c, d = fn(sl.shard(torch.ones(16), "<dp: S(0)>")).shards
    assert torch.equal(a, b) and torch.equal(c, d) and not torch.equal(a, c)


def test_a_setting_that_changes_between_calls_is_seen():
    scale = 2.0

    def scaled(x):
        return x * scale

    fn = sl.shard_fn(lambda x: sl.local(scaled, out_like=x)(x))
    with sl.Mesh.simulated({"dp": 2}):
        assert fn(torch.ones(())).item() == 2
        scale = 3.0
        assert fn(torch.ones(())).item() == 3


def through_a_helper(x):
    return x * LEARNED[0]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[1:], r"returns torch.float64 \[4, 3\] on \w+, but out_like says torch.float64 \[5, 3\]"),
        (lambda x: x.mul_(2), "writes into an argument"),
        (lambda x: through_a_helper(x), "a tensor that requires a gradient, and that it was not given"),
        (lambda x: sl.all_reduce(x, "dp"), "sl.all_reduce cannot be called"),
        (lambda x: sl.all_to_all(x, "tp", counts=[2, 3])[0], "No argument of sl.local is <tp: V>"),
        (lambda x: sl.all_to_all(x[:, sl.axis_index("dp") :], "dp", counts=[2, 3])[0], "rows of different shapes"),
    ],
)
def test_mistakes_are_refused(fn, message):
    function = sl.shard_fn(lambda x: sl.local(fn, out_like=x)(x), in_types=["<dp: V>"])
    with sl.Mesh.simulated({"dp": 2, "tp": 2}), pytest.raises(sl.ShardTypeError, match=message):
        function(sl.shard(operands()[0].detach(), "<dp: S(0)>"))


def test_a_checkpoint_inside_the_function_may_not_ask_about_ranks():
    """Backward would repeat the question where the answer is that of one device."""

    def scaled(x, inside):
        size = None if inside else sl.axis_size("dp")
        return checkpoint(lambda x: (x * (size or sl.axis_size("dp"))).sin(), x, use_reentrant=False)

    fn = sl.shard_fn(lambda x, inside: sl.local(scaled, out_like=x)(x, inside), in_types=["<dp: V>", None])
    x, mesh = operands()[0], sl.Mesh.simulated({"dp": 2})
    sl.testing.check(fn, x, False, mesh=mesh)
    with pytest.raises(sl.ShardTypeError, match="axis_size cannot be called under a checkpoint that starts inside"):
        sl.testing.check(fn, x, True, mesh=mesh)
