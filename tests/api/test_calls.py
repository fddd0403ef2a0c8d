"""What a call of a `shard_fn` does: its mesh, its refusals, and the language's rules of choice."""

import threading
import types
import warnings

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from shardlang.language import limits
from tests.reference import agrees, kinds, randn

TP = sl.Mesh.simulated({"tp": 2})


@sl.shard_fn
def mlp(x: "<dp: V, tp: S(-1)>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<dp: V, tp: S(-1)>":
    return F.linear(F.gelu(F.linear(x, w1)), w2)


def test_without_a_mesh_it_is_the_plain_function():
    x, w1, w2 = randn(4, 6), randn(8, 6), randn(6, 8)
    assert torch.equal(mlp(x, w1, w2), mlp.__wrapped__(x, w1, w2))
    with pytest.raises(sl.ShardTypeError, match="No mesh is in force"):
        mlp.plan(x, w1, w2)


def test_an_axis_that_the_mesh_lacks_is_dropped_and_listed():
    x, w1, w2 = randn(4, 6), randn(8, 6), randn(6, 8)
    expected = mlp(x, w1, w2)
    with sl.Mesh.simulated({"TP": 2}), warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(mlp(x, w1, w2).full(), expected)
        assert mlp.plan(x, w1, w2).dropped == ("dp",)
        assert "dp" in str(mlp.plan(x, w1, w2))


def test_dropping_a_varying_axis_warns_if_the_mesh_has_one_that_is_never_named():
    with sl.Mesh.simulated({"data": 2, "tp": 2}), pytest.warns(UserWarning, match="no axis 'dp', and has 'data'"):
        mlp(randn(4, 6), randn(8, 6), randn(6, 8))


def test_a_plain_tensor_is_no_piece_on_a_simulated_mesh():
    with sl.Mesh.simulated({"dp": 2}), pytest.raises(sl.ShardTypeError, match=r"sl\.shard.*sl\.from_local"):
        mlp(randn(4, 6), randn(8, 6), randn(6, 8))


def test_a_plain_tensor_gets_its_gradient_once():
    w, x = randn(3), randn(4, 3)
    sl.shard_fn(lambda x, w: (x @ w).sum())(sl.shard(x, "tp: S(0)", TP), w).backward()
    torch.testing.assert_close(w.grad, x.sum(0))


def test_uneven_chunks_become_pieces_of_their_own_shape():
    x = sl.shard(torch.arange(5.0), "dp: S(0)", sl.Mesh.simulated({"dp": 2}))
    means = sl.shard_fn(lambda x: x.mean(), in_types=("dp: V",))(x)
    assert [mean.item() for mean in means.shards] == [1, 3.5]


def test_an_inner_split_cannot_become_a_piece_until_it_is_made_outermost():
    x = sl.shard(torch.arange(8.0), "<tp: S(0), dp: S(0)>", sl.Mesh.simulated({"dp": 2, "tp": 2}))
    fn = sl.shard_fn(lambda x: x.sum(), in_types=("dp: V",))
    with pytest.raises(sl.ShardTypeError, match=r'sl.reshard\(..., "<dp: S\(0\), tp: S\(0\)>"\) first'):
        fn(x)
    assert [s.item() for s in fn(sl.reshard(x, "<dp: S(0), tp: S(0)>")).shards] == [6, 6, 22, 22]


@pytest.mark.parametrize("other", ["tp: S(0)", "tp: P"])
def test_a_piece_does_not_mix_with_a_split_or_pending_operand(other):
    v = sl.from_local([torch.ones(4)] * 2, "tp: V", TP)
    with pytest.raises(sl.ShardTypeError, match=r"mul mixes <tp: V> with <tp: [SP]"):
        sl.shard_fn(lambda v, x: v * x)(v, sl.shard(torch.ones(4), other, TP))


@pytest.mark.parametrize(
    ("function", "types", "result", "forward"),
    [
        (lambda a, b: a + b, ("P", "I"), "I", ["all_reduce"]),
        (lambda a, b: a + b, ("P", "S(1)"), "S(1)", ["reduce_scatter"]),
        (lambda a, b: (a + b).T.sum(0) * 2, ("P", "P"), "P", []),
        (lambda a, b: a * b, ("R", "I"), "R", []),
        (lambda a, b: a * b, ("I", "S(1)"), "S(1)", []),
        (lambda a, b: a * b, ("S(0)", "S(1)"), "S(0)", ["all_to_all"]),
        (lambda a, b: a[0] * b, ("S(1)", "S(0)"), "S(0)", ["all_gather"]),
        (lambda a, b: a @ b, ("S(0)", "S(1)"), "S(1)", ["all_gather"]),
        (lambda a, b: a @ b, ("S(0)", "S(0)"), "P", ["all_to_all"]),
        (lambda a, b: a @ b, ("S(1)", "I"), "P", []),
        (lambda a, b: a.relu() + a.T.sin() + a * b, ("P", "I"), "I", ["all_reduce"]),
    ],
)
def test_layouts_follow_the_rule_of_choice(function, types, result, forward):
    seen = []

    def recording(a, b):
        y = function(a, b)
        seen.append(str(sl.typeof(y).get("tp")))
        return y

    pairs = [(randn(4, 4, seed=i), f"tp: {type}") for i, type in enumerate(types)]
    _, plan = agrees(recording, TP, *pairs, out_types=f"tp: {result}")
    assert (seen[-1], kinds(plan, "forward")) == (result, forward)


def test_a_whole_value_that_is_used_twice_has_its_gradient_reduced_once():
    _, plan = agrees(lambda x, w: (x * w).sin() * w, TP, (randn(4, 3), "tp: S(0)"), (randn(3), ""))
    assert kinds(plan, "backward") == ["all_reduce"]


def test_a_nested_signature_is_enforced_where_it_is_called():
    @sl.shard_fn
    def inner(w: "<tp: R>"):
        assert str(sl.typeof(w)) == "<tp: R>"
        return w

    x, w = sl.shard(randn(4, 3), "tp: S(0)", TP), sl.shard(randn(3), "tp: S(0)", TP)
    plan = sl.shard_fn(lambda x, w: x * inner(w)).plan(x, w)
    assert (kinds(plan, "forward"), kinds(plan, "backward")) == (["all_gather"], ["all_gather", "reduce_scatter"])
    assert "argument w of inner()" in plan.collectives[0].reason
    assert plan.collectives[0].source.startswith("test_calls.py:")


def test_an_op_without_a_rule_is_gathered_and_listed():
    torch.library.define("shardlang_tests::mystery", "(Tensor x) -> Tensor")
    torch.library.impl("shardlang_tests::mystery", "CompositeExplicitAutograd", lambda x: x.flip(0).cumsum(0))
    _, plan = agrees(lambda x: torch.ops.shardlang_tests.mystery(x), TP, (torch.arange(5.0), "tp: S(0)"))
    assert len(plan.fallbacks) == 1 and plan.fallbacks[0].startswith("mystery at test_calls.py:")


def test_a_function_with_too_many_ops_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "TRACED_OPS", 50)

    @sl.shard_fn
    def forever(x):
        while True:
            x = x + 1

    with TP, pytest.raises(sl.ShardTypeError, match="more than 50 ops"):
        forever(torch.ones(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.add_(1), "writes into the argument x"),
        (lambda x: x[:1].zero_(), "writes into the argument x"),
        (lambda x: types.SimpleNamespace(y=x), "traced tensors inside"),
    ],
)
def test_an_impure_function_is_refused_at_its_line(function, message):
    with pytest.raises(sl.ShardTypeError, match=message) as error:
        sl.shard_fn(function)(sl.shard(torch.ones(4), "tp: S(0)", TP))
    assert "test_calls.py:" in str(error.value).splitlines()[1]


def test_values_from_two_meshes_are_refused():
    x, y = (sl.shard(torch.ones(4), "tp: S(0)", sl.Mesh.simulated({"tp": n})) for n in (2, 4))
    with pytest.raises(sl.ShardTypeError, match=r"argument y of .* is on Mesh.simulated\(\{'tp': 4\}\)"):
        sl.shard_fn(lambda x, y: x + y)(x, y)


def test_an_abstract_mesh_plans_and_does_not_run():
    with sl.Mesh.abstract({"dp": 2**20, "tp": 8}):
        args = [torch.empty(shape, device="meta") for shape in [(4, 64), (256, 64), (64, 256)]]
        assert kinds(mlp.plan(*args), "forward") == ["reduce_scatter"]
        with pytest.raises(sl.ShardTypeError, match="only plans"):
            mlp(*args)


def test_the_mesh_in_force_belongs_to_its_thread():
    seen = []
    with TP:
        thread = threading.Thread(target=lambda: seen.append(sl.current_mesh()))
        thread.start()
        thread.join()
        assert (seen, sl.current_mesh()) == ([None], TP)
    assert sl.current_mesh() is None


def test_a_users_text_stays_text_in_generated_code():
    def f(x):
        return F.gelu(x, approximate="tanh")

    f.__name__ = "f(): pass\nraise SystemExit #"
    agrees(f, TP, (randn(3), "tp: S(0)"))


def test_a_misspelt_option_is_refused_with_the_options_that_there_are():
    with pytest.raises(sl.ShardTypeError, match=r"(?s)no option 'complie'.*test_calls.py.*rng, compile, bucket_mb"):
        sl.shard_fn(complie=True)


def test_a_sum_that_a_nested_function_leaves_pending_is_taken_in_its_reduce_dtype():
    terms = sl.shard(torch.tensor([256, 1, 1, 1, 1], dtype=torch.bfloat16), "<dp: S(0)>", sl.Mesh.simulated({"dp": 5}))
    total = sl.shard_fn(lambda x: x.sum(), reduce_dtype=torch.float32)
    assert sl.shard_fn(lambda x: total(x) * 2)(terms).item() == 520
