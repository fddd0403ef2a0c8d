"""Training resumes on another mesh as if it had never stopped, even after a kill in the middle of a save."""

import itertools
import os
import pathlib
import pickle
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

import shardlang as sl
from tests.modules.models import INPUTS, TENSOR_PARALLEL, batch, build, gpt2, mlp, phi3
from tests.ranks import RankError, Ranks
from tests.reference import randn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
DROPOUT = {"vocab_size": 37, "resid_pdrop": 0.2, "embd_pdrop": 0.2}


def train(module, optimizer, steps):
    losses = []
    for step in steps:
        loss = module(**batch(module, seed=step)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def start(make, mesh, fsdp=None, meta=False, rng="local", **changes):
    with torch.device("meta" if meta else "cpu"):
        model = build(make, **changes)
    sharded = sl.shard_module(model, TENSOR_PARALLEL[make], INPUTS, fsdp, mesh, rng=rng)
    return sharded, torch.optim.AdamW(sharded.parameters(), 0.01, eps=1e-4)


def unbroken(make, **changes):
    model = build(make, **changes)
    torch.manual_seed(7)
    return train(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4), range(4))


@pytest.mark.parametrize("fsdp", [None, "dp"])
def test_adamw_saved_at_tp_2_and_resumed_at_dp_2_equals_four_unbroken_steps(fsdp, tmp_path):
    sharded, optimizer = start(phi3, sl.Mesh.simulated({"tp": 2}))
    losses = train(sharded, optimizer, range(2))
    state = {"model": sharded.state_dict(), "optimizer": sharded.optimizer_state_dict(optimizer)}
    dcp.save(state, checkpoint_id=tmp_path)
    sharded, optimizer = start(phi3, sl.Mesh.simulated({"dp": 2}), fsdp, meta=True)
    state = {"model": sharded.state_dict(), "optimizer": sharded.optimizer_state_dict(optimizer)}
    dcp.load(state, checkpoint_id=tmp_path)
    sharded.load_state_dict(state["model"])
    sharded.load_optimizer_state_dict(optimizer, state["optimizer"])
    assert losses + train(sharded, optimizer, range(2, 4)) == pytest.approx(unbroken(phi3), abs=1e-5)


def first_half(make_mesh, shape, folder):
    mesh = make_mesh(shape)
    mesh.manual_seed(7)
    sharded, optimizer = start(gpt2, mesh, "dp", rng="whole", **DROPOUT)
    losses = train(sharded, optimizer, range(2))
    sharded.save_checkpoint(folder, optimizer, extra={"step": 2})
    return losses


def second_half(make_mesh, shape, folder):
    sharded, optimizer = start(gpt2, make_mesh(shape), "dp", meta=True, rng="whole", **DROPOUT)
    return train(sharded, optimizer, range(sharded.load_checkpoint(folder, optimizer)["step"], 4))


@pytest.mark.cpu_only("it compares with the random numbers of the CPU")
def test_a_run_with_dropout_resumes_on_other_real_and_simulated_meshes(ranks, tmp_path):
    expected = pytest.approx(unbroken(gpt2, **DROPOUT), abs=1e-5)
    before, *_ = ranks.run(first_half, sl.Mesh.distributed, {"dp": 2, "tp": 2}, tmp_path)
    for after in ranks.run(second_half, sl.Mesh.distributed, {"dp": 4}, tmp_path):
        assert before + after == expected
    assert before + second_half(sl.Mesh.simulated, {"tp": 3}, tmp_path) == expected


def test_local_random_numbers_continue_on_the_same_mesh(tmp_path):
    mesh = sl.Mesh.simulated({"dp": 2, "tp": 2})
    mesh.manual_seed(3)
    sharded, optimizer = start(gpt2, mesh, **DROPOUT)
    train(sharded, optimizer, range(2))
    sharded.save_checkpoint(tmp_path, optimizer)
    expected = train(sharded, optimizer, range(2, 4))
    sharded, optimizer = start(gpt2, sl.Mesh.simulated(mesh.shape), meta=True, **DROPOUT)
    sharded.load_checkpoint(tmp_path, optimizer)
    assert train(sharded, optimizer, range(2, 4)) == expected


def small(mesh, kind=torch.optim.AdamW, **settings):
    sharded = sl.shard_module(build(mlp), {"0.*": "<tp: S(0)>"}, fsdp="dp", mesh=mesh)
    return sharded, kind(sharded.parameters(), lr=0.1, **settings)


def step(sharded, optimizer):
    sharded(randn(4, 6)).full().square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.Adam, {"amsgrad": True, "fused": True}),
        (torch.optim.NAdam, {}),
        (torch.optim.RMSprop, {"centered": True}),
        (torch.optim.Adagrad, {}),
    ],
)
@pytest.mark.parametrize("steps", [0, 2])
def test_an_optimiser_resumes_with_its_settings_and_a_frozen_weight(kind, settings, steps, tmp_path):
    runs = [small(sl.Mesh.simulated(shape), kind, **settings) for shape in ({"tp": 2}, {"dp": 4})]
    for sharded, _ in runs:
        sharded.params["2.bias"].requires_grad_(False)
    runs[0][1].param_groups[0].update(lr=0.03, initial_lr=0.1)
    for _ in range(steps):
        step(*runs[0])
    runs[0][0].save_checkpoint(tmp_path, runs[0][1])
    runs[1][0].load_checkpoint(tmp_path, runs[1][1])
    for run in runs * 2:
        step(*run)
    assert runs[1][1].param_groups[0]["initial_lr"] == 0.1
    torch.testing.assert_close(*(sharded.full_state_dict() for sharded, _ in runs))


def test_an_optimiser_that_does_not_fit_is_refused_and_nothing_is_loaded(tmp_path):
    mesh = sl.Mesh.simulated({"dp": 2})
    saved, optimizer = small(mesh)
    step(saved, optimizer)
    saved.save_checkpoint(tmp_path / "with", optimizer)
    saved.save_checkpoint(tmp_path / "without")
    sharded, other = small(mesh, torch.optim.RMSprop)
    groups = [{"params": sl.local_tensors(value)} for value in sharded.params.values()]
    for folder, wrong, message in [
        ("without", other, "holds no optimiser"),
        ("with", {"step": 1}, "Expected an optimiser"),
        ("with", other, "only one has exp_avg"),
        ("with", torch.optim.SGD(sharded.parameters()), "had state for"),
        ("with", torch.optim.AdamW(groups), "parameter groups are not those"),
        ("with", torch.optim.AdamW(sharded.module.parameters()), "not from the original's"),
        ("with", torch.optim.Adafactor(sharded.parameters()), "elementwise optimiser"),
    ]:
        with pytest.raises(sl.ShardTypeError, match=message):
            sharded.load_checkpoint(tmp_path / folder, wrong)
        torch.testing.assert_close(sharded.full_state_dict(), build(mlp).state_dict())


def test_the_save_of_a_larger_model_is_refused(tmp_path):
    mesh, model = sl.Mesh.simulated({"dp": 2}), build(mlp)
    sl.shard_module(model, mesh=mesh).save_checkpoint(tmp_path)
    with pytest.raises(sl.ShardTypeError, match=r"has model\.2\.weight, model\.2\.bias, which the module lacks"):
        sl.shard_module(model[:1], mesh=mesh).load_checkpoint(tmp_path)


@pytest.mark.parametrize("holds_frozen", [True, False])
def test_a_parameter_that_was_frozen_after_its_first_step_resumes(holds_frozen, tmp_path):
    saved, resumed = (small(sl.Mesh.simulated(shape)) for shape in ({"tp": 2}, {"dp": 4}))
    step(*saved)
    for sharded, _ in (saved, resumed):
        sharded.params["0.weight"].requires_grad_(False)
    if not holds_frozen:
        resumed = resumed[0], torch.optim.AdamW([p for p in resumed[0].parameters() if p.requires_grad])
    saved[0].save_checkpoint(tmp_path, saved[1])
    resumed[0].load_checkpoint(tmp_path, resumed[1])
    for sharded, optimizer in (saved, resumed):
        step(sharded, optimizer)
        sharded.params["0.weight"].requires_grad_(holds_frozen)
        step(sharded, optimizer)
    torch.testing.assert_close(resumed[0].full_state_dict(), saved[0].full_state_dict())


def plain_step(model, optimizer):
    model(randn(4, 6)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


LAYOUTS = {
    "optimizer": lambda model, optimizer: {"model": model, "optimizer": optimizer},
    "nested": lambda model, optimizer: {"app": {"model": model, "ema": dict(model), "optim": optimizer}},
    "flattened": lambda model, optimizer: {**model, "optimizer": optimizer},
    "numbered": lambda model, optimizer: {"net": model, "opt": optimizer},
}


def save_with_fsdp2(folder):
    model = fully_shard(build(mlp), mesh=sl.Mesh.distributed({"dp": 4}).device_mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, weight_decay=0.2)
    plain_step(model, optimizer)
    for name, layout in LAYOUTS.items():
        options = StateDictOptions(flatten_optimizer_state_dict=name == "flattened")
        weights, state = get_state_dict(model, optimizer, options=options)
        dcp.save(layout(weights, optimizer.state_dict() if name == "numbered" else state), checkpoint_id=folder / name)


def test_a_checkpoint_of_fsdp2_resumes_with_its_optimiser(ranks, tmp_path):
    ranks.run(save_with_fsdp2, tmp_path)
    model = build(mlp)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, weight_decay=0.2)
    for _ in range(2):
        plain_step(model, optimizer)
    for name in LAYOUTS:
        sharded, optimizer = small(sl.Mesh.simulated({"dp": 2, "tp": 2}))
        sharded.load_checkpoint(tmp_path / name, optimizer)
        step(sharded, optimizer)
        torch.testing.assert_close(sharded.full_state_dict(), model.state_dict(), check_device=False)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda weights: {"teacher": weights, "student": dict(weights)}, "several such models: student, teacher"),
        (
            lambda weights: {**weights, "0.weight": weights["0.weight"].to(torch.int8), "0.scale": torch.ones(1)},
            r"quantised: 0\.weight is stored as torch\.int8, and 0\.scale",
        ),
    ],
)
def test_a_checkpoint_from_elsewhere_that_would_be_misread_is_refused(state, message, tmp_path):
    dcp.save(state(build(mlp).state_dict()), checkpoint_id=tmp_path)
    with pytest.raises(sl.ShardTypeError, match=message):
        small(sl.Mesh.simulated({"dp": 2}))[0].load_checkpoint(tmp_path)


def test_a_save_that_fails_raises_an_ordinary_exception_and_keeps_the_last_one(tmp_path):
    sharded, _ = small(sl.Mesh.simulated({"dp": 2}))
    sharded.save_checkpoint(tmp_path, extra="good", keep=1)
    with pytest.raises((AttributeError, pickle.PicklingError), match="pickle"):
        sharded.save_checkpoint(tmp_path, extra=lambda: None, keep=1)
    disk_is_full = mock.patch.object(dcp.FileSystemWriter, "write_data", side_effect=OSError("No space left"))
    with disk_is_full, pytest.raises(OSError, match="No space left"):
        sharded.save_checkpoint(tmp_path, keep=1)
    assert sharded.load_checkpoint(tmp_path) == "good"


def die_in_the_second_save(folder, moment):
    sharded, optimizer = small(sl.Mesh.distributed({"dp": 2}))
    step(sharded, optimizer)
    sharded.save_checkpoint(folder, optimizer, extra=1, keep=1)
    step(sharded, optimizer)
    rank, holder, name, survives = {
        "among the tensors": (1, sl.Sharded, "__get_tensor_shard__", 5),
        "before the metadata": (0, dcp.FileSystemWriter, "finish", 0),
        "removing the old save": (0, pathlib.Path, "unlink", 2),
    }[moment]
    real, calls = getattr(holder, name), itertools.count()

    def fatal(*args, **kwargs):
        if dist.get_rank() == rank and next(calls) == survives:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    setattr(holder, name, fatal)
    sharded.save_checkpoint(folder, optimizer, extra=2, keep=1)


@pytest.mark.parametrize(
    ("moment", "steps"), [("among the tensors", 1), ("before the metadata", 1), ("removing the old save", 2)]
)
def test_a_kill_in_the_middle_of_a_save_leaves_a_checkpoint_that_loads(moment, steps, tmp_path):
    # On a busy machine, the other rank may report its lost connection well before the death is seen. In the
    # last case it is waiting at a check, and reports nothing.
    with Ranks(2, grace=30 if steps == 1 else 0.5) as pool, pytest.raises(RankError, match="died with code -9"):
        pool.run(die_in_the_second_save, tmp_path, moment)
    assert len(list(tmp_path.iterdir())) == 2 and list(tmp_path.glob("save-000002/*.distcp"))
    resumed, reference = (small(sl.Mesh.simulated({"tp": 3})) for _ in range(2))
    assert resumed[0].load_checkpoint(tmp_path, resumed[1]) == steps
    for run in [resumed, *[reference] * (steps + 1)]:
        step(*run)
    torch.testing.assert_close(resumed[0].full_state_dict(), reference[0].full_state_dict())
    resumed[0].save_checkpoint(tmp_path, keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["save-000003"]
