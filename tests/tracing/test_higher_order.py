"""`scan`, `map` and `associative_scan` have one device's values and gradients."""

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows

import shardlang as sl
from tests.reference import agrees, kinds, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def looped(step, carry, xs, reverse=False):
    """What `scan` means. PyTorch's own would take seconds to compile."""
    outputs = []
    for x in reversed(xs.unbind()) if reverse else xs.unbind():
        carry, y = step(carry, x)
        outputs.append(y)
    return carry, torch.stack(outputs[::-1] if reverse else outputs)


def holds(function, mesh, *pairs, traced=scan, plain=looped):
    """Compares `function(traced, ...)` on the mesh with `function(plain, ...)` on one device."""
    return agrees(lambda *xs: function(plain if type(xs[0]) is torch.Tensor else traced, *xs), mesh, *pairs)


def recurrence(scan, xs, w):
    def step(state, x):
        h = torch.tanh(state["h"] @ w + x)
        return {"h": h, "total": state["total"] + h}, h * 2

    state, ys = scan(step, {"h": torch.zeros_like(xs[0]), "total": xs[0]}, xs, reverse=True)
    return ys * state["total"]


def check_recurrence(kind):
    mesh = getattr(sl.Mesh, kind)({"dp": 2, "tp": 2})
    result, plan = holds(recurrence, mesh, (randn(3, 5, 4), "<dp: S(1)>"), (randn(4, 4), "<>"))
    # The weight's gradient is reduced once, and not in each step.
    assert str(result.type["dp"]) == "S(1)" and [(c.phase, c.kind) for c in plan.collectives] == [
        ("backward", "all_reduce")
    ]


def test_a_recurrence_keeps_its_batch_split():
    check_recurrence("simulated")


def test_a_recurrence_keeps_its_batch_split_on_real_ranks(ranks):
    ranks.run(check_recurrence, "distributed")


def test_a_scan_over_layers_has_each_layers_collectives():
    def layers(scan, x, weights):
        return scan(lambda x, w: (x + (x @ w).relu() @ w.T, x.new_zeros(())), x, weights)[0]

    _, plan = holds(layers, MESH, (randn(4, 3), "<dp: S(0)>"), (randn(3, 3, 6), "<tp: S(2)>"))
    assert kinds(plan, "forward") == ["all_reduce"] * 3


def test_a_scan_sees_a_change_to_what_its_function_reads():
    class Config:
        decay = 0.5

    def step(total, x):
        return total * Config.decay + x, None

    fn, x = sl.shard_fn(lambda x: scan(step, x.new_zeros(2), x)[0]), sl.shard(torch.ones(2, 2), "<dp: S(1)>", MESH)
    assert fn(x).full().tolist() == [1.5, 1.5] and fn.plan(x).graph is fn.plan(x).graph
    Config.decay = 2
    assert fn(x).full().tolist() == [3, 3]


@pytest.mark.parametrize(
    "step", [lambda c, x: (c[:1], x), lambda c, x: (c.float(), x), lambda c, x: ([c], x), lambda c, x: c + x]
)
def test_a_carry_that_changes_its_form_is_refused(step):
    with pytest.raises(sl.ShardTypeError, match="carry"):
        sl.shard_fn(lambda x: scan(step, x[0], x))(sl.shard(randn(3, 2), "<>", MESH))


def test_map_calls_its_function_on_each_row():
    def plain(function, xs, *args):
        return torch.stack([function(x, *args) for x in xs])

    pairs = (randn(3, 5, 4), "<dp: S(1)>"), (randn(4, 2), "<tp: S(1)>")
    _, plan = holds(lambda each, x, w: each(torch.matmul, x, w), MESH, *pairs, traced=map_rows, plain=plain)
    assert not kinds(plan, "forward")


def linear_recurrence(a, b, mode):
    def combine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    return associative_scan(combine, (a, b), 1, combine_mode=mode)[1]


def test_an_associative_scan_sees_a_change_to_what_its_function_reads():
    ops = [torch.add]
    fn = sl.shard_fn(lambda x: associative_scan(lambda a, b: ops[0](a, b) * 1, x, 0, combine_mode="generic"))
    x = sl.shard(torch.full((3,), 3), "<>", MESH)
    assert fn(x).full().tolist() == [3, 6, 9]
    ops[0] = torch.mul
    assert fn(x).full().tolist() == [3, 9, 27]


def test_an_associative_scan_keeps_the_other_dimensions_split():
    pairs = [(randn(5, 7, 4, seed=seed), "<dp: S(0), tp: S(2)>") for seed in (0, 1)]
    _, plan = agrees(lambda a, b: linear_recurrence(a, b, "generic"), MESH, *pairs)
    assert not plan.collectives
