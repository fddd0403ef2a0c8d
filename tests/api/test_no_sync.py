"""`no_sync`: gradients stay pending sums, are summed once, and are those of one device whatever happens meanwhile."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.modules.models import INPUTS, TENSOR_PARALLEL, assert_same_weights, batch, build, llama, pair, whole
from tests.reference import randn

ROWS = {"x": "<dp: S(0)>"}
SUMS = ("all_reduce", "reduce_scatter")


class TwoHeads(nn.Module):
    """Its weights are used directly, transposed, shifted, sliced, twice, or not at all."""

    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(6, 6), nn.ModuleList([nn.Linear(6, 3), nn.Linear(6, 3)])
        self.gain, self.positions = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.zeros(9, 6))

    def forward(self, x, head=0):
        h = (self.trunk(x) * (1 + self.gain) + self.positions[:2].sum(0)).tanh()
        return self.heads[head](h @ self.trunk.weight.T).square().sum()


def microbatch(seed):
    return randn(7, 6, seed=seed).detach()


def sums_of_gradients(log, axis="dp"):
    return [(c.kind, c.bytes) for c in log.collectives if c.phase == "backward" and c.kind in SUMS and axis in c.axes]


def with_pending_sums(mesh, fsdp="dp", **options):
    reference, model = pair(TwoHeads, None, ROWS, fsdp, mesh, **options)
    with sl.no_sync():
        for module in (reference, model):
            for seed in range(2):
                module(microbatch(seed), head=seed).backward()
    return reference, model


def sums_once(mesh, fsdp):
    with sl.record() as log:
        reference, model = with_pending_sums(mesh, fsdp)
    assert sums_of_gradients(log) == []
    with sl.record() as log:
        assert all(str(p.grad.type) == "<dp: P>" for p in model.parameters())
    assert log.collectives == []
    assert_same_weights(model, reference)
    with sl.record() as log:
        for module in (reference, model):
            module(microbatch(2)).backward()
    # The second head is summed too, though this microbatch has not used it.
    assert all(p.grad.type == p.type for p in model.parameters())
    assert_same_weights(model, reference)
    padded = sum(p.shards[0].nbytes * 3 if fsdp else p.nbytes * 1.5 for p in model.parameters())
    assert mesh.backend.kind == "distributed" or sum(size for _, size in sums_of_gradients(log)) == padded


@pytest.mark.parametrize("fsdp", [None, "dp"])
def test_the_next_backward_outside_the_block_sums_every_gradient_once(on_four, fsdp):
    on_four(sums_once, fsdp)


def step(module, optimizer=torch.optim.AdamW):
    # Adam takes a short way from its second step on.
    if "optimizer" not in vars(module):
        module.optimizer = optimizer(module.parameters(), lr=0.1)
    module.optimizer.step()


def each_gradient(change):
    return lambda module: [change(p) for p in module.parameters()]


MEANWHILE = {
    "a step": step,
    "zero_grad": lambda m: m.zero_grad(),
    "zero_grad in place": lambda m: m.zero_grad(set_to_none=False),
    "an optimiser's zero_grad": lambda m: torch.optim.SGD(m.parameters(), foreach=True).zero_grad(False),
    "our clipping": lambda m: sl.clip_grad_norm_(m, 0.1),
    "PyTorch's clipping": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    "clipping by value": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.1),
    "scaling in place": each_gradient(lambda p: setattr(p, "grad", p.grad.div_(3))),
    "assignment": each_gradient(lambda p: setattr(p, "grad", p.grad * 2)),
    "a penalty outside the module": lambda m: m.gain.square().sum().backward(),
    "a hook": lambda m: m.gain.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1)),
    "a conversion": lambda m: m.float().double(),
    "a copy": copy.deepcopy,
}


def with_interruptions(mesh, names):
    for name in names:
        reference, model = with_pending_sums(mesh)
        for module in (reference, model):
            for seed in range(2):
                MEANWHILE[name](module)
                with sl.no_sync():
                    module(microbatch(seed), head=seed).backward()
            module(microbatch(3)).backward()
        assert_same_weights(model, reference, 1e-5 if name == "a conversion" else 1e-9)


@pytest.mark.parametrize("name", MEANWHILE)
def test_what_is_done_to_pending_gradients_is_what_it_is_on_one_device(name):
    with_interruptions(sl.Mesh.simulated({"dp": 2}), [name])


def interrupted_on_real_ranks():
    with_interruptions(sl.Mesh.distributed({"dp": 4}), ["a step", "a hook"])


def test_the_same_holds_on_real_ranks(ranks):
    ranks.run(interrupted_on_real_ranks)


def test_zero_grad_between_a_call_and_its_backward_drops_the_earlier_terms():
    reference, model = with_pending_sums(sl.Mesh.simulated({"dp": 2}))
    for module in (reference, model):
        loss = module(microbatch(2))
        module.zero_grad()
        loss.backward()
    assert_same_weights(model, reference)


def test_a_backward_sums_the_modules_that_shared_a_block_and_no_others():
    mesh = sl.Mesh.simulated({"dp": 2})
    first, second, unrelated = (sl.parallelize(build(TwoHeads), None, ROWS, mesh=mesh) for _ in range(3))
    for modules in ([unrelated], [first, second]):
        with sl.no_sync():
            sum(module(microbatch(0)) for module in modules).backward()
    first(microbatch(1)).backward()
    assert [str(module.gain.grad.type) for module in (first, second, unrelated)] == ["<dp: I>", "<dp: I>", "<dp: P>"]
    terms = weakref.ref(unrelated.gain.grad)
    del unrelated
    # The first pass frees the autograd nodes, which hide their references from the collector.
    gc.collect()
    gc.collect()
    assert terms() is None


def test_autograd_grad_gives_its_own_gradient_and_leaves_the_pending_ones():
    modules = reference, model = with_pending_sums(sl.Mesh.simulated({"dp": 2}))
    with sl.no_sync():
        expected, got = (torch.autograd.grad(m(microbatch(2)), [m.gain, m.trunk.weight]) for m in modules)
    torch.testing.assert_close(list(map(whole, got)), list(expected))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("overflows", [False, True])
def test_a_loss_scaler_unscales_pending_gradients_and_finds_an_overflow_on_one_rank(overflows):
    modules = reference, model = pair(TwoHeads, None, ROWS, "dp", sl.Mesh.simulated({"dp": 2}))
    x = microbatch(0).float()
    x[-1, 0] = torch.inf if overflows else 1
    for module in modules:
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(module.float().parameters(), 0.1)
        with sl.no_sync():
            scaler.scale(module(x)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 2.0 ** (16 - overflows)
    assert_same_weights(model, reference, 1e-5)


def test_saving_leaves_the_sums_pending_and_saves_the_weights(tmp_path):
    mesh = sl.Mesh.simulated({"dp": 2})
    reference, model = with_pending_sums(mesh)
    sl.save_checkpoint(tmp_path, model, torch.optim.AdamW(model.parameters()))
    assert str(model.gain.grad.type) == "<dp: P>"
    sl.load_checkpoint(tmp_path, model)
    assert_same_weights(model, reference)


def with_bare_shards(mesh):
    reference = build(TwoHeads)
    model = sl.shard_module(build(TwoHeads), None, ROWS, "dp", mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for clear in (optimizer.zero_grad, lambda: optimizer.zero_grad(False), lambda: model.zero_grad(False)):
        with sl.no_sync():
            model(microbatch(0)).backward()
        with pytest.raises(sl.ShardTypeError, match="bare shards cannot step"):
            optimizer.step()
        with pytest.raises(sl.ShardTypeError, match="pending sum"):
            next(model.parameters()).grad.norm()
        clear()
    with sl.no_sync():
        model(microbatch(1)).backward()
    model(microbatch(2)).backward()
    optimizer.step()
    (reference(microbatch(1)) + reference(microbatch(2))).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    torch.testing.assert_close(model.full_state_dict(), reference.state_dict())


def test_bare_shards_can_be_cleared_but_not_stepped_while_sums_are_pending(on_four):
    on_four(with_bare_shards)


def test_a_function_leaves_only_its_weights_pending():
    def loss(x, w, penalised, plain):
        return (x @ w.T * penalised + plain).square().sum() + penalised.square().sum()

    mesh = sl.Mesh.simulated({"dp": 2, "tp": 2})
    wholes = [randn(4, 6), randn(5, 6), randn(5), randn(5, seed=1)]
    args = [*sl.shard(wholes[:3], ["<dp: S(0)>", "<tp: S(0)>", "<tp: S(0)>"], mesh), randn(5, seed=1)]
    with sl.no_sync():
        for _ in range(2):
            loss(*wholes).backward()
            sl.shard_fn(loss)(*args).backward()
    assert [str(x.grad.type) for x in args[:3]] == ["<dp: S(0), tp: I>", *["<dp: P, tp: S(0)>"] * 2]
    torch.testing.assert_close([whole(x.grad) for x in args], [x.grad for x in wholes])


def test_a_fully_sharded_and_sequence_parallel_llama_with_checkpoints():
    mesh, remat = sl.Mesh.simulated({"dp": 2, "tp": 2}), {"model.layers.0": "full", "model.layers.1": "selective"}
    types = TENSOR_PARALLEL[llama] | {"model.layers.*": "<tp: S(1)> -> <tp: S(1)>"}
    reference, model = pair(llama, types, INPUTS, "dp", mesh, remat=remat)
    with sl.record() as log:
        for module in (reference, model):
            with sl.no_sync():
                module(**batch(module)).loss.backward()
    assert sums_of_gradients(log) == [] and str(model.model.norm.weight.grad.type) == "<dp: P, tp: P>"
    for module in (reference, model):
        module(**batch(module, seed=1)).loss.backward()
    assert_same_weights(model, reference, 2e-6)


def own_batches():
    mesh = sl.Mesh.distributed({"dp": 4})
    reference, model = pair(TwoHeads, None, {"x": "<dp: V>"}, "dp", mesh)
    for module in (reference, model):
        module.trunk.requires_grad_(False)
    for seed in range(3):
        pieces = [randn(rank, 6, seed=seed).detach() for rank in range(4)]
        reference(torch.cat(pieces)).backward()
        with sl.no_sync() if seed < 2 else torch.enable_grad(), sl.record() as log:
            model(pieces[torch.distributed.get_rank()]).backward()
        assert bool(sums_of_gradients(log)) == (seed == 2)
    assert_same_weights(model, reference)


def test_ranks_with_ragged_batches_and_frozen_weights(ranks):
    ranks.run(own_batches)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_call(reentrant):
    modules = reference, model = with_pending_sums(sl.Mesh.simulated({"dp": 2}))
    for module in modules:
        checkpoint(module, microbatch(2).requires_grad_(), use_reentrant=reentrant).backward()
    assert all(p.grad.type == p.type for p in model.parameters())
    assert_same_weights(model, reference)


def test_terms_are_added_up_in_the_wider_dtype_of_their_sum():
    mesh, fn = sl.Mesh.simulated({"dp": 2}), sl.shard_fn(F.linear, grad_reduce_dtype=torch.float32)
    w = sl.shard(torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True), "<>", mesh)
    for value in [256.0, *[1.0] * 4]:
        with sl.no_sync():
            fn(sl.shard(torch.full((2, 1), value, dtype=torch.bfloat16), "<dp: S(0)>", mesh), w).sum().backward()
    # In bfloat16, 256 + 1 is 256.
    assert sl.clip_grad_norm_(w, 1e9) == 520 and w.grad.dtype == torch.bfloat16


def test_ranks_may_select_different_numbers_of_rows():
    def loss(x, weight):
        return F.linear(x[x[:, 0] > 0], weight).square().sum()

    mesh, x, whole_weight = sl.Mesh.simulated({"dp": 2}), microbatch(0).abs(), randn(3, 6)
    x[:3, 0] = -1
    weight = sl.shard(whole_weight, "<dp: S(0)>", mesh)
    with sl.no_sync():
        sl.shard_fn(lambda x: loss(x, sl.reshard(weight, "<dp: R>")))(sl.shard(x, "<dp: S(0)>", mesh)).backward()
    loss(x, whole_weight).backward()
    torch.testing.assert_close(weight.grad.full(), whole_weight.grad)


def test_a_gradient_that_is_held_while_pending_is_still_the_gradient_after_the_sum():
    reference, model = with_pending_sums(sl.Mesh.simulated({"dp": 2}))
    for module in (reference, model):
        held = [weight.grad for weight in module.parameters()]
        module(microbatch(2)).backward()
        for gradient in held:
            gradient.mul_(0.5)
    assert_same_weights(model, reference)


def test_a_weight_that_is_frozen_between_a_call_and_its_backward_gets_no_term():
    reference, model = with_pending_sums(sl.Mesh.simulated({"dp": 2}))
    for module in (reference, model):
        loss = module(microbatch(2))
        module.trunk.requires_grad_(False)
        loss.backward()
    assert_same_weights(model, reference)


def test_a_step_sums_what_its_closure_leaves_pending():
    reference, model = pair(TwoHeads, None, ROWS, "dp", sl.Mesh.simulated({"dp": 2}))
    for module in (reference, model):
        closure = sl.no_sync()(lambda module=module: module(microbatch(0)).backward())
        torch.optim.SGD(module.parameters(), 0.1, fused=True).step(closure)
    assert model.gain.grad.type == model.gain.type
    assert_same_weights(model, reference)


def test_it_is_refused_inside_a_function():
    def inside(x):
        with sl.no_sync():
            return x

    with pytest.raises(sl.ShardTypeError, match="no_sync"):
        sl.shard_fn(inside)(sl.shard(randn(2), "<>", sl.Mesh.simulated({"dp": 2})))
