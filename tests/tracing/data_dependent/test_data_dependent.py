"""Ops whose results depend on values in their shapes, or are Python numbers."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def ids(x):
    return (x.detach().flatten().abs() * 3).long()


def assigned(x):
    y, mask = x.clone(), x[..., 0] > 0
    y[mask] = x[mask].tanh()
    return y


def scattered(x):
    mask = x[..., 0] > 0
    return x.new_zeros(x.shape).masked_scatter(mask.view(*mask.shape, 1), x[mask] * 2)


FUNCTIONS = {
    "item": lambda x: x * x.sum().item(),
    "tolist": lambda x: x * x[:, 0, 0].tolist()[1],
    "float": lambda x: x + float(x.amax().detach()),
    "numpy": lambda x: x + x.detach().cpu().numpy().max(),
    "branch": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "slice": lambda x: x[:, : ids(x)[0] + 1],
    "factory": lambda x: x.sum() * torch.arange(ids(x).amax() + 1),
    "narrow": lambda x: x.narrow(1, ids(x)[0] % 2, 2),
    "mask": lambda x: x[x > 0],
    "row mask": lambda x: x[x[:, 0, 0] > 0],
    "token mask": lambda x: x[x[..., 0] > 0],
    "inner mask": lambda x: x[:, x[0, :, 0] > 0],
    "mask and index": lambda x: x[x[:, 0, 0] > 0, :, torch.tensor([1])],
    "empty mask": lambda x: x[x > 100].sum(),
    "mean of selected": lambda x: x[x > 0].mean(),
    "max of selected": lambda x: x[x > 1.5].amax(),
    "softmax over selected": lambda x: x[x[..., 0] > 0].softmax(0),
    "cumsum of selected": lambda x: x[x > 0].cumsum(0),
    "selected twice": lambda x: (y := x[x[..., 0] > 0])[y[:, 1] > 0],
    "selected by position": lambda x: (y := x[x[..., 0] > 0]) * torch.arange(len(y))[:, None],
    "equal masks": lambda x: x[x[..., 0] > 0] * x[..., 1][x[..., 0] > 0][:, None],
    "assigned": assigned,
    "scattered": scattered,
    "masked_select": lambda x: x.masked_select(x[:1] > 0),
    "nonzero": lambda x: x.relu().nonzero(),
    "where": lambda x: x[torch.where(x > 0)],
    "bincount": lambda x: torch.bincount(ids(x)),
    "weighted bincount": lambda x: torch.bincount(ids(x), x.detach().flatten(), minlength=20),
    "unique": lambda x: torch.cat(torch.unique(ids(x), return_inverse=True, return_counts=True)),
    "unique rows": lambda x: torch.unique_consecutive((x[:, :, 0] > 0).long(), dim=0),
    "repeat_interleave": lambda x: x.repeat_interleave(ids(x)[:5], 0),
    "tensor_split": lambda x: torch.tensor_split(x, ids(x)[:2].sort().values.cpu(), 1)[2],
    "one_hot": lambda x: F.one_hot(ids(x)),
    "equal": lambda x: x * torch.equal(x, x.relu()) + torch.equal(x, x + 0),
    "allclose": lambda x: x * torch.allclose(x, x + 1e-12),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
}


@pytest.mark.parametrize("type", ["<dp: S(0), tp: S(2)>", "<dp: S(1), tp: I>"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_those_of_one_device(name, type):
    function = FUNCTIONS[name]
    if name == "cond":
        # Outside a trace, torch.cond would spend seconds in the compiler.
        x = randn(5, 3, 4)
        result = sl.shard_fn(function)(sl.shard(x, type, MESH))
        torch.testing.assert_close(result.full(), FUNCTIONS["branch"](x))
    else:
        agrees(function, MESH, (randn(5, 3, 4), type))


def masked_loss(hidden, weight, labels):
    mask = labels != -100
    return F.cross_entropy(F.linear(hidden[mask], weight), labels[mask])


@pytest.mark.parametrize("batch", ["<dp: S(0)>", "<dp: S(1)>"])
@pytest.mark.parametrize("unlabelled", [slice(0), slice(2)], ids=["all ranks", "one rank"])
def test_a_loss_on_selected_rows_moves_no_activation(batch, unlabelled):
    labels = torch.tensor([[1, -100, 3, 0], [-100, -100, -100, 5], [2, 2, 4, 1], [-100, 0, -100, -100]])
    labels[unlabelled] = -100
    _, plan = agrees(masked_loss, MESH, (randn(4, 4, 64), batch), (randn(6, 64), "<tp: S(0)>"), (labels, batch))
    over_dp = [c for c in plan.collectives if c.axes == ("dp",)]
    assert {c.kind for c in over_dp} == {"all_reduce"}
    assert all(c.bytes <= 16 for c in over_dp if c.phase == "forward")
    assert [c.bytes for c in over_dp if c.phase == "backward"] == [3 * 64 * 8]


@pytest.mark.parametrize("function", [assigned, scattered])
def test_selected_rows_go_back_without_moving(function):
    _, plan = agrees(function, MESH, (randn(5, 3, 4), "<dp: S(0)>"))
    assert [(c.kind, c.bytes) for c in plan.collectives] == [("all_reduce", 8)]


def test_bincount_sums_counts_and_gathers_nothing():
    _, plan = agrees(torch.bincount, MESH, (ids(randn(30)), "<dp: S(0)>"))
    assert kinds(plan, "forward") == ["all_reduce", "all_reduce"]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[x[:2] > 0], IndexError, "shape of the mask"),
        (lambda x: torch.bincount(ids(x) - 1), RuntimeError, "non-negative"),
        (lambda x: x.repeat_interleave(ids(x)[:5] - 9, 0), RuntimeError, "negative"),
        (lambda x: x if x else -x, RuntimeError, "ambiguous"),
        (lambda x: x.item(), RuntimeError, "cannot be converted"),
    ],
)
def test_bad_input_raises_as_on_one_device(function, error, message):
    for run, x in ((function, randn(5, 3)), (sl.shard_fn(function), sl.shard(randn(5, 3), "<dp: S(0)>", MESH))):
        with pytest.raises(error, match=message):
            run(x)


@pytest.mark.parametrize(
    "assertion",
    [
        lambda x: torch._check(bool((x < 9).all()), lambda: "too large"),
        lambda x: torch._check_tensor_all(x < 9, lambda: "too large"),
        lambda x: torch._assert_async((x < 9).all(), "too large"),
        lambda x: torch._assert((x < 9).all(), "too large"),
    ],
)
def test_an_assertion_is_checked_in_every_call(assertion):
    @sl.shard_fn
    def checked(x):
        assertion(x)
        return x + 1

    good, bad = (sl.shard(torch.tensor([1.0, 2, 3, last]), "<dp: S(0)>", MESH) for last in (4, 40))
    for _ in range(2):
        assert checked(good).full().tolist() == [2, 3, 4, 5]
        with pytest.raises((RuntimeError, AssertionError), match="too large"):
            checked(bad)


def test_an_asynchronous_assertion_is_no_read():
    checked = sl.shard_fn(lambda x: torch._assert_async(x.sum() > 0) or x + 1)
    plan = checked.plan(sl.shard(torch.ones(4), "<dp: S(0)>", MESH))
    assert not plan.reads and kinds(plan, "forward") == ["all_reduce"]


def test_equal_numbers_that_nest_otherwise_are_another_answer():
    fn = sl.shard_fn(lambda x: x.tolist())
    for shape in [(2, 6), (3, 4), (4, 3), (6, 2)]:
        assert fn(sl.shard(torch.ones(shape), "<dp: I>", MESH)) == torch.ones(shape).tolist()


def test_an_op_may_have_hundreds_of_results():
    agrees(lambda x: torch.stack(x.unbind()[::-1]), MESH, (randn(300, 2), "<dp: S(1)>"))
