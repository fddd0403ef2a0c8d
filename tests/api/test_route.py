"""`sl.route` against a dense mixture on one device, in which every token meets a copy of its experts' weights."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardlang as sl

WIDTH, HIDDEN = 8, 16


def grouped(rows, counts, up, down):
    gate, value = sl.grouped_matmul(rows, counts, up).chunk(2, -1)
    return sl.grouped_matmul(F.silu(gate) * value, counts, down)


def looped(rows, counts, up, down):
    results = []
    for expert, own in enumerate(rows.split(counts.tolist())):
        if len(own):
            gate, value = (own @ up[expert]).chunk(2, -1)
            results.append((F.silu(gate) * value) @ down[expert])
    return torch.cat(results)


def kernel(rows, counts, up, down):
    offsets = counts.cumsum(0, dtype=torch.int32)
    gate, value = F.grouped_mm(rows, up, offs=offsets).chunk(2, -1)
    return F.grouped_mm(F.silu(gate) * value, down, offs=offsets)


def repeated(rows, counts, up, down):
    gate, value = torch.einsum("nd,ndh->nh", rows, up.repeat_interleave(counts, 0)).chunk(2, -1)
    return torch.einsum("nh,nhd->nd", F.silu(gate) * value, down.repeat_interleave(counts, 0))


def dense(x, choices, gates, up, down):
    gate, value = torch.einsum("td,tkdh->tkh", x, up[choices]).chunk(2, -1)
    return (torch.einsum("tkh,tkhd->tkd", F.silu(gate) * value, down[choices]) * gates[..., None]).sum(1)


def mixture(x, choices, gates, up, down, fn=grouped):
    return sl.route(fn, x, choices, up, down, gates=gates)


def ungated(x, choices, gates, up, down, fn=grouped):
    return (sl.route(fn, x, choices, up, down) * gates[..., None]).sum(1)


def recomputed(*args):
    return checkpoint(mixture, *args, use_reentrant=False)


def operands(tokens=12, experts=8, only=None, dtype=torch.float64):
    generator = torch.Generator().manual_seed(tokens)
    shapes = (tokens, WIDTH), (tokens, 2), (experts, WIDTH, 2 * HIDDEN), (experts, HIDDEN, WIDTH)
    x, gates, up, down = (torch.randn(s, generator=generator).to(dtype).div(2).requires_grad_() for s in shapes)
    choices = torch.randint(experts, (tokens, 2), generator=generator)
    return x, choices if only is None else choices.fill_(only), gates, up, down


def compare(mesh, tokens, up, down=None, function=mixture, given=None, **options):
    """Checks values and gradients, and that the plan lists what runs. Returns the plan and the log."""
    given = given or operands()
    types = [tokens] * 3 + [up, up if down is None else down]
    fn = sl.shard_fn(function, in_types=types, **options)
    want = dense(*given)
    seed = torch.linspace(-1, 1, want.numel(), dtype=want.dtype).view_as(want)
    wanted = torch.autograd.grad(want, [t for t in given if t.requires_grad], seed)
    with mesh:
        args = [sl.shard(t.detach().requires_grad_(t.requires_grad), own) for t, own in zip(given, types)]
        cotangent = sl.shard(seed, sl.typeof(fn(*args)))
        with sl.record() as log:
            got = fn(*args)
            got.backward(cotangent)
        plan = fn.plan(*args)
    torch.testing.assert_close(got.full(), want.to(mesh.device))
    for arg, gradient in zip([arg for arg in args if arg.requires_grad], wanted):
        torch.testing.assert_close(arg.grad.full(), gradient.to(mesh.device))
    listed, ran = ([(c.kind, c.axes, c.phase, c.reason) for c in own.collectives] for own in (plan, log))
    assert listed == ran
    assert all(real.bytes <= planned.worst_bytes for planned, real in zip(plan.collectives, log.collectives))
    return plan, log


def sent(plan, phase="forward"):
    return [(c.kind, *c.axes) for c in plan.collectives if c.phase == phase]


EP = [("all_to_all", "ep")] * 3
COLUMNS, ROWS = "tp: S(2, blocks=2)", "tp: S(1)"
LAYOUTS = {
    "own tokens": ({"dp": 4}, "<dp: S(0)>", "", "", []),
    "expert parallel": ({"ep": 4}, "<ep: S(0)>", "<ep: S(0)>", None, EP),
    "whole tokens": ({"ep": 4}, "", "<ep: S(0)>", None, [("all_reduce", "ep")]),
    "tokens on two axes": ({"dp": 2, "ep": 2}, "<dp: S(0), ep: S(0)>", "<ep: S(0)>", None, EP),
    "experts in blocks": ({"dp": 2, "ep": 2}, "<ep: S(0, blocks=3)>", "<ep: S(0, blocks=2)>", None, EP),
    "one whole weight": ({"ep": 4}, "<ep: S(0)>", "", "<ep: S(0)>", EP),
    "experts on two axes": (
        {"dp": 2, "ep": 2},
        "<dp: S(0), ep: S(0)>",
        "<ep: S(0), dp: S(0)>",
        None,
        [("all_to_all", "dp", "ep")] * 3,
    ),
    "experts on more axes than tokens": (
        {"ep": 2, "tp": 2},
        "<ep: S(0)>",
        "<tp: S(0), ep: S(0)>",
        None,
        [*EP, ("all_reduce", "tp")],
    ),
    "tensor parallel": (
        {"ep": 2, "tp": 2},
        "<ep: S(0)>",
        f"<ep: S(0), {COLUMNS}>",
        f"<ep: S(0), {ROWS}>",
        [*EP, ("all_reduce", "tp")],
    ),
}


def check_layouts(kind):
    for name, (shape, tokens, up, down, forward) in LAYOUTS.items():
        for function in (mixture, functools.partial(ungated, fn=looped))[: 1 + (name != "tensor parallel")]:
            plan, _ = compare(getattr(sl.Mesh, kind)(shape), tokens, up, down, function)
            assert sent(plan) == forward, name
            assert not plan.fallbacks, name


def check_hard_cases(kind):
    mesh = getattr(sl.Mesh, kind)({"ep": 4})
    cases = [operands(only=5), operands(tokens=2), operands(tokens=0), operands(experts=6), operands(experts=3, only=0)]
    for given in cases:
        for function in (mixture, functools.partial(ungated, fn=looped), recomputed):
            compare(mesh, "<ep: S(0)>", "<ep: S(0)>", function=function, given=given)
        compare(mesh, "", "<ep: S(0)>", given=given)
    x, choices, *rest = operands()
    choices[-1, -1] = 8
    with mesh, pytest.raises(sl.ShardTypeError, match="a choice outside 0 to 7"):
        sl.shard_fn(mixture, in_types=["<ep: S(0)>"] * 5)(x, choices, *rest)


@pytest.mark.parametrize("check", [check_layouts, check_hard_cases])
def test_in_the_simulator(check):
    check("simulated")


@pytest.mark.parametrize("check", [check_layouts, check_hard_cases])
def test_on_real_ranks(ranks, check):
    ranks.run(check, "distributed")


def compiled_on_ranks():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        compare(sl.Mesh.distributed({"ep": 4}), "<ep: S(0)>", "<ep: S(0)>", given=operands(only=5), compile=True)


def test_a_compiled_rank_that_is_sent_nothing_joins_backward(ranks):
    ranks.run(compiled_on_ranks)


def with_ranks_out_of_order():
    from torch.distributed.device_mesh import DeviceMesh

    device = sl.Mesh.distributed({"ep": 4}).device.type
    mesh = sl.Mesh.from_device_mesh(DeviceMesh(device, [2, 0, 3, 1], mesh_dim_names=("ep",)))
    compare(mesh, "<ep: S(0)>", "<ep: S(0)>")


def test_a_mesh_may_list_its_ranks_in_any_order(ranks):
    ranks.run(with_ranks_out_of_order)


@pytest.mark.parametrize("function", [mixture, ungated])
def test_one_device(function):
    given = operands()
    torch.testing.assert_close(function(*given), dense(*given))
    x, choices, _, *weights = given
    seen = []
    sl.route(lambda rows, counts, *_: seen.extend([rows, counts]) or rows, x, choices, *weights)
    tokens = [token for expert in range(8) for token in range(12) for choice in choices[token] if choice == expert]
    assert torch.equal(seen[0], x[tokens]) and seen[1].tolist() == [int((choices == e).sum()) for e in range(8)]


@pytest.mark.parametrize("fn", [grouped, looped, kernel, repeated])
def test_ranks_that_share_an_expert_keep_its_weights_split_under_sequence_parallelism(fn):
    mesh, function = sl.Mesh.simulated({"ep": 2, "tp": 2}), functools.partial(mixture, fn=fn)
    types = "<ep: S(0), tp: S(0)>", f"<ep: S(0), {COLUMNS}>", f"<ep: S(0), {ROWS}>"
    plan, _ = compare(mesh, *types, function, operands(dtype=torch.float32), out_types=types[0])
    assert sent(plan) == [*[("all_gather", "tp")] * 3, *EP, ("reduce_scatter", "tp")]
    assert plan.redundancy == 1 and not plan.fallbacks


def scaled_by_width(rows, counts, up, down):
    return grouped(rows, counts, up, down) * (down.shape[1] / HIDDEN)


def cut_at_a_number(rows, counts, up, down):
    hidden = sl.grouped_matmul(rows, counts, up)
    return sl.grouped_matmul(F.silu(hidden[:, :HIDDEN]) * hidden[:, HIDDEN:], counts, down)


@pytest.mark.parametrize(
    ("fn", "up"), [(grouped, "<tp: S(2)>"), (scaled_by_width, COLUMNS), (cut_at_a_number, COLUMNS)]
)
def test_weights_are_gathered_if_the_function_would_be_wrong_on_shards(fn, up):
    function, up = functools.partial(mixture, fn=fn), f"<{up.strip('<>')}>"
    plan, _ = compare(sl.Mesh.simulated({"tp": 2}), "", up, f"<{ROWS}>", function)
    assert "cannot keep the split over tp" in plan.fallbacks[0]


@pytest.mark.parametrize("trained", [0, 2, 3])
def test_only_the_gradients_that_are_needed_travel(trained):
    given = [tensor.detach().requires_grad_(index == trained) for index, tensor in enumerate(operands())]
    plan, _ = compare(sl.Mesh.simulated({"ep": 2}), "<ep: S(0)>", "<ep: S(0)>", given=given)
    assert len(sent(plan, "backward")) == {0: 2, 2: 0, 3: 1}[trained]


def test_ragged_pieces_are_routed():
    x, choices, gates, up, down = operands()
    fn = sl.shard_fn(mixture, in_types=["<ep: V>"] * 3 + ["<ep: S(0)>"] * 2)
    with sl.Mesh.simulated({"ep": 3}):
        pieces = [sl.from_local(list(t.detach().split([9, 0, 3])), "<ep: V>") for t in (x, choices, gates)]
        sl.testing.check(fn, pieces[0].requires_grad_(), *pieces[1:], up, down)


def check_reading_ranks(mesh):
    def reading(x, choices, *rest):
        y = mixture(-x if choices.sum() < 0 else x, choices, *rest)
        return mixture(-y if y.isnan().any() else y, choices, *rest)

    x, choices, gates, up, down = operands(tokens=9)
    fn = sl.shard_fn(reading, in_types=["<dp: V>"] * 3 + ["<dp: S(0)>"] * 2)
    sl.testing.check(fn, x, choices, gates, up, down, mesh=mesh)


def test_ranks_that_read_their_own_pieces_may_route_different_numbers_of_tokens(on_four):
    on_four(check_reading_ranks)


def test_sharded_values_are_routed_outside_a_function():
    given = operands()
    with sl.Mesh.simulated({"ep": 2}), sl.record() as log:
        got = mixture(*sl.shard(list(given), "<ep: S(0)>"))
        assert sent(log) == EP
        torch.testing.assert_close(got.full(), dense(*given))


def test_a_selective_checkpoint_sends_nothing_again():
    def selective(*args):
        contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        return checkpoint(lambda *args: mixture(*args).neg().neg(), *args, use_reentrant=False, context_fn=contexts)

    mesh = sl.Mesh.simulated({"ep": 2})
    assert len(sent(compare(mesh, "<ep: S(0)>", "<ep: S(0)>", function=recomputed)[0], "backward")) == 5
    assert len(sent(compare(mesh, "<ep: S(0)>", "<ep: S(0)>", function=selective)[0], "backward")) == 2


def gathering_weights(x, choices, gates, up, down):
    up, down = (sl.reshard(weight, "<dp: R>") for weight in (up, down))
    return mixture(x, choices, gates, up, down, looped)


@pytest.mark.parametrize("compile", [False, True])
def test_stored_experts_are_gathered_again_and_compiled_code_routes_once(compile):
    mesh, stored = sl.Mesh.simulated({"dp": 2, "ep": 2}), "<ep: S(0), dp: S(1)>"
    plan, _ = compare(mesh, "<dp: S(0), ep: S(0)>", stored, function=gathering_weights, compile=compile)
    assert sent(plan, "backward").count(("all_to_all", "ep")) == 2
    assert any("gathered again" in c.reason for c in plan.collectives)


def test_the_plan_has_the_bytes_of_an_even_load_and_of_the_worst():
    x, choices, *rest = operands(tokens=16)
    mesh, even = sl.Mesh.simulated({"ep": 4}), torch.arange(32).remainder(8).view(16, 2)
    plan, log = compare(mesh, "<ep: S(0)>", "<ep: S(0)>", given=(x, even, *rest))
    assert [c.bytes for c in plan.collectives] == [c.bytes for c in log.collectives] == [48, *[6 * WIDTH * 8] * 4]
    worst = [compare(mesh, "<ep: S(0)>", "<ep: S(0)>", given=(x, choices * 0 + e, *rest))[1] for e in (0, 7)]
    assert [c.worst_bytes for c in plan.collectives] == [
        max(a.bytes, b.bytes) for a, b in zip(*(own.collectives for own in worst))
    ]
    assert "at an even load; at most 2.0 KiB" in str(plan)


def test_a_large_layer_is_planned_without_memory():
    tokens, experts, width, hidden = 2**20, 256, 7168, 2048
    shapes = (tokens, width), (tokens, 8), (experts, width, 2 * hidden), (experts, hidden, width)
    x, gates, up, down = (torch.empty(s, dtype=torch.bfloat16, device="meta", requires_grad=True) for s in shapes)
    choices = torch.empty(tokens, 8, dtype=torch.int64, device="meta")
    with sl.Mesh.abstract({"ep": 64}):
        args = sl.shard([x, choices, gates, up, down], "<ep: S(0)>")
        plan = sl.shard_fn(functools.partial(mixture, fn=kernel)).plan(*args)
    rows = tokens * 8 // 64
    assert (plan.flops, plan.redundancy) == (3 * 2 * rows * 3 * width * hidden, 1)
    # The weights; then the rows, their results with gradients, and four hidden tensors; then x, y and y's gradient.
    by_hand = 2 * (4 * 3 * width * hidden + rows * (3 * width + 4 * hidden) + 3 * rows // 8 * width)
    assert plan.peak_bytes == pytest.approx(by_hand, rel=0.01)


def test_new_numbers_of_tokens_need_no_new_trace():
    traces = []
    fn = sl.shard_fn(mixture, in_types=["<ep: S(0)>"] * 5)
    with sl.Mesh.simulated({"ep": 2}):
        for tokens in (8, 12, 16, 20, 30):
            given = operands(tokens)
            torch.testing.assert_close(fn(*given).full(), dense(*given))
            traces.append(fn._traces)
    assert traces == [1, 2, 2, 2, 2]


def test_the_function_may_close_over_tensors_and_loop_variables():
    @sl.shard_fn
    def layers(x: "<ep: S(0)>", choices: "<ep: S(0)>", up: "<ep: S(0)>", gain):
        for power in (1, 2):
            scale = gain**power

            def fn(rows, counts, up):
                return sl.grouped_matmul(rows, counts, up)[:, :WIDTH] * scale + power  # noqa: B023

            x = sl.route(fn, x, choices, up).mean(1)
        return x

    x, choices, _, up, _ = operands(experts=4, only=1)
    sl.testing.check(layers, x, choices, up, x[0].detach().requires_grad_(), mesh=sl.Mesh.simulated({"ep": 2}))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.scale = nn.Parameter(operands(experts=4)[3]), nn.PReLU().double(), 1.0

    def experts(self, rows, counts, up):
        return self.act(sl.grouped_matmul(rows, counts, up)) * self.scale

    def forward(self, x, choices):
        return sl.route(self.experts, x, choices, self.up).square().mean()


@pytest.mark.parametrize("remat", [None, {"": "selective"}])
def test_the_function_may_use_a_parallel_module(remat):
    plain, layer, (x, choices, *_) = Layer(), Layer(), operands(experts=4)
    inputs = dict.fromkeys(["x", "choices"], "<ep: S(0)>")
    sl.parallelize(layer, {"up": "<ep: S(0)>"}, inputs, "ep", sl.Mesh.simulated({"ep": 2}), remat=remat)
    for scale in (1.0, 3.0):
        for module in (plain, layer):
            module.scale = scale
            module(x.detach(), choices).backward()
        for ours, theirs in zip(layer.parameters(), plain.parameters()):
            torch.testing.assert_close(ours.grad.full(), theirs.grad)


def test_the_function_runs_under_the_autocast_of_its_call():
    def function(*args):
        with torch.autocast(args[0].device.type, torch.bfloat16):
            return sl.route(looped, args[0], args[1], *args[3:])

    fn = sl.shard_fn(function, in_types=["<ep: S(0)>"] * 5)
    assert (
        sl.testing.check(fn, *operands(dtype=torch.float32), mesh=sl.Mesh.simulated({"ep": 2})).dtype == torch.bfloat16
    )


def test_random_numbers_differ_between_experts_and_repeat_in_a_checkpoint():
    def dropped(x, choices, weight):
        return checkpoint(sl.route, lambda rows, *_: F.dropout(rows), x, choices, weight, use_reentrant=False)

    with sl.Mesh.simulated({"ep": 2, "tp": 2}):
        given = [torch.ones(2, 64, requires_grad=True), torch.tensor([[1], [0]]), torch.ones(2)]
        x, *rest = sl.shard(given, "<ep: S(0)>")
        y = sl.shard_fn(dropped)(x, *rest)
        y.sum().backward()
    assert torch.equal(y.shards[0], y.shards[1]) and not torch.equal(y.shards[0], y.shards[2])
    assert torch.equal(x.grad.full(), y.full()[:, 0])


def test_selected_rows_are_routed():
    @sl.shard_fn
    def masked(x: "<ep: S(0)>", choices: "<ep: S(0)>", gates: "<ep: S(0)>", up: "<ep: S(0)>", down):
        keep = choices[:, 0] > 2
        return mixture(x[keep], choices[keep], gates[keep], up, down).sum(0)

    sl.testing.check(masked, *operands(), mesh=sl.Mesh.simulated({"ep": 2}))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda rows, *_: rows - rows.mean(0), "combines different rows in mean"),
        (lambda rows, *_: rows.softmax(0), "combines different rows in softmax"),
        (lambda rows, *_: rows @ rows.T @ rows, "combines different rows in matmul"),
        (lambda rows, *_: rows / len(rows), "or on the number of rows"),
        (lambda rows, n, _: torch.cat([r * e for e, r in enumerate(rows.split(n.tolist()))]), "its expert's number"),
        (lambda rows, *_: rows[1:], "returns shape"),
        (lambda rows, *_: rows if rows.sum() > 0 else -rows, "reads the values of rows"),
        (lambda rows, *_: sl.all_reduce(rows, "ep"), "sl.all_reduce cannot be called"),
        (lambda rows, counts, up, table=torch.ones(8, 1): rows * table[: len(counts)].sum(), "a row for each of the 8"),  # noqa: B008
        (lambda rows, counts, up: rows + up.mul_(2)[0, :, 0], "a weight of sl.route"),
    ],
)
def test_a_function_that_would_be_wrong_on_a_rank_is_refused(fn, message):
    x, choices, _, up, _ = operands()
    function = sl.shard_fn(lambda *args: sl.route(fn, *args), in_types=["<ep: S(0)>"] * 3)
    with sl.Mesh.simulated({"ep": 2}), pytest.raises(sl.ShardTypeError, match=message):
        function(x, choices, up.detach())


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 8), (torch.float32, 5), (torch.float64, 8)])
def test_grouped_matmul_takes_any_dtype_and_width(dtype, width):
    rows, counts = torch.randn(5, width, dtype=dtype, requires_grad=True), torch.tensor([2, 0, 3])
    matrices = torch.randn(3, 4, width, dtype=dtype, requires_grad=True)
    got = sl.grouped_matmul(rows, counts, matrices.mT)
    want = torch.einsum("nd,nhd->nh", rows, matrices.repeat_interleave(counts, 0))
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), [rows, matrices])] for y in (got, want)))
