"""Any optimiser, PyTorch's own clipping, `GradScaler` and `AveragedModel` work on `Sharded` parameters."""

import contextlib
import copy
import inspect
import math
import sys
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import shardlang as sl
from tests.eager.support import assert_same, matrix, on_both, on_mesh

TYPES = ["<a: S(0), b: S(0)>", "<b: S(1)>", "<a: I>", None]
"""The last parameter stays a plain tensor."""


class OrthogonalMomentum(torch.optim.Optimizer):
    """An optimiser that is not PyTorch's: it works through `.data`, on whole matrices, and in a flat view."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", p.data.new_zeros(p.numel()))
            momentum.mul_(0.9).add_(p.grad.data.view(-1))
            update = momentum.view_as(p) / momentum.norm().item()
            for _ in range(3):
                update = 1.5 * update - 0.5 * update @ update.mT @ update
            u, _, vh = torch.linalg.svd(update, full_matrices=False)
            p.data.add_(update + u @ vh, alpha=-self.param_groups[0]["lr"])


def forms():
    kinds = [kind for kind in vars(torch.optim).values() if inspect.isclass(kind)]
    # SparseAdam takes only sparse gradients.
    for kind in [kind for kind in kinds if kind.__name__ not in ("Optimizer", "SparseAdam")] + [OrthogonalMomentum]:
        offered = [name for name in ("foreach", "fused") if name in inspect.signature(kind).parameters]
        yield pytest.param(kind, dict.fromkeys(offered[:1], False), id=kind.__name__)
        yield from (pytest.param(kind, {name: True}, id=f"{kind.__name__} {name}") for name in offered)


def parameters(sharded, dtype=torch.float64):
    plain = [matrix(seed).to(dtype) for seed in range(len(TYPES))]
    return nn.ParameterList(sl.shard(x, t) if sharded and t else x for x, t in zip(plain, TYPES))


@sl.shard_fn
def loss_of(a, b, c, d):
    return ((a @ b.T).tanh() @ (c * d)).square().mean()


def train(weights, kind, options):
    extra = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}, "Adam": {"amsgrad": True}}.get(kind.__name__, {})
    optimizer = kind(weights, lr=0.05, **options, **extra)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(*weights)
        loss.backward()
        return loss

    for step in range(3):
        optimizer.step(closure)
        scheduler.step()
        if step == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return list(weights)


@contextlib.contextmanager
def without_bfloat16():
    """Muon orthogonalises in bfloat16, where the order of a sum shows. This keeps it in float64."""
    # Releases cast by the method or by the dtype.
    muon, in_float64 = sys.modules[torch.optim.Muon.step.__module__], types.ModuleType("torch")
    vars(in_float64).update(vars(torch), bfloat16=torch.float64)
    with mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.clone()), mock.patch.object(muon, "torch", in_float64):
        yield


@without_bfloat16()
def check_optimizer(mesh, kind, options):
    with_mesh = train(parameters(True), kind, options)
    sl.set_mesh(None)
    assert_same(with_mesh, train(parameters(False), kind, options))
    assert not torch.allclose(with_mesh[0], matrix(0), atol=1e-5)


@pytest.mark.parametrize(("kind", "options"), list(forms()))
def test_an_optimiser_trains_as_on_one_device(ranks, kind, options):
    on_both(ranks, check_optimizer, kind, options)


def test_muon_in_bfloat16_errs_no_more_than_twice_as_much_as_on_one_device():
    with without_bfloat16():
        exact = torch.stack(train(parameters(False), torch.optim.Muon, {}))
    plain = torch.stack(train(parameters(False), torch.optim.Muon, {}))
    with sl.Mesh.simulated({"a": 2, "b": 2}):
        sharded = torch.stack(train(parameters(True), torch.optim.Muon, {})).full()
    assert 0 < (sharded - exact).norm() < 2 * (plain - exact).norm()


def check_adam_without_a_closure(mesh, options):
    def train_adamw(weights):
        optimizer = torch.optim.AdamW([{"params": weights[:2]}, {"params": weights[2:], "lr": 0.2}], **options)
        row = weights[0].detach()[4]
        for step in range(4):
            optimizer.zero_grad()
            loss_of(*weights).backward()
            if step in (0, 3):
                weights[1].grad = None
            optimizer.step()
        return list(weights), row, optimizer.state_dict()["state"]

    got = train_adamw(parameters(True))
    sl.set_mesh(None)
    assert_same(got, train_adamw(parameters(False)))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True, "amsgrad": True}, {"fused": True}])
def test_adamw_on_local_tensors_keeps_its_state_and_views_up_to_date(ranks, options):
    on_both(ranks, check_adam_without_a_closure, options)


def check_same(mesh, program, *args):
    got = program(True, *args)
    sl.set_mesh(None)
    assert_same(got, program(False, *args))


def clip(sharded, options):
    weights = parameters(sharded)
    loss_of(*weights).backward()
    norm = nn.utils.clip_grad_norm_(list(weights), 0.1, error_if_nonfinite=True, **options)
    nn.utils.clip_grad_value_(weights, 0.01, foreach=options.get("foreach"))
    return norm, [p.grad for p in weights]


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"norm_type": math.inf}, {"norm_type": 1}])
def test_pytorchs_clipping_takes_the_norm_of_the_whole_gradients(ranks, options):
    on_both(ranks, check_same, clip, options)


def scaled_training(sharded, fused):
    weights = parameters(sharded, torch.float32)
    optimizer = torch.optim.Adam(weights, lr=0.1, fused=fused)
    scaler = torch.amp.GradScaler(weights[0].device.type, init_scale=4.0)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(*weights)).backward()
        if step == 1:
            # Only one rank holds this element.
            weights[0].grad[4, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
    return list(weights), scaler.get_scale()


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_makes_every_rank_skip_the_step(ranks, fused):
    on_both(ranks, check_same, scaled_training, fused)


def averaged(sharded, exponential):
    weights = parameters(sharded)
    average = swa_utils.AveragedModel(
        weights, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5) if exponential else None
    )
    for _ in range(3):
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach().cos(), weights[:3])
        average.update_parameters(weights)
    return list(average.parameters())


@pytest.mark.parametrize("exponential", [False, True])
def test_an_averaged_model_follows_the_parameters(ranks, exponential):
    on_both(ranks, check_same, averaged, exponential)


def compiled_steps(sharded):
    weights = parameters(sharded, torch.float32)[:2]
    optimizer = torch.optim.Adam(weights, lr=0.1)
    step = torch.compile(optimizer.step, backend="aot_eager") if sharded else optimizer.step
    for _ in range(2):
        (weights[0] * weights[1]).sum().backward()
        step()
    return list(weights)


def test_a_step_under_torch_compile_equals_one_device():
    torch.compiler.reset()
    on_mesh("simulated", check_same, compiled_steps)
