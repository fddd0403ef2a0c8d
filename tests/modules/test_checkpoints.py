"""A parallel module resumes on another mesh, with any optimiser, as if one device had never stopped."""

import collections
import pathlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardlang as sl
from tests.modules.models import INPUTS, TENSOR_PARALLEL, build, gpt2, mlp
from tests.reference import randn
from tests.releases.v1 import write as released

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TYPES = {"0.*": "<tp: S(0)>", "2.weight": "<tp: S(1)>"}
BEFORE, AFTER = {"dp": 2, "tp": 2}, {"dp": 4}


class Unknown(torch.optim.Optimizer):
    """It keeps state in every kind of container, in shapes of its own, and for no parameter."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure):
        torch.enable_grad()(closure)()
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(recent=collections.deque(), by_power={2: torch.zeros_like(p)}, nothing={})
            state["recent"].append(torch.stack([p.grad, p.grad.sin()]))
            state["by_power"][2] += p.grad**2
            state["norms"] = (p.grad.square().sum(), state.get("norms", (1.0,))[0])
            update = sum(state["recent"]).sum(0) + state["by_power"][2] / state["norms"][1] + len(state["nothing"])
            p.sub_(update.tanh(), alpha=0.01 / self.state["calls"])


def muon_and_adamw(params):
    params = list(params)
    return [torch.optim.Muon([p for p in params if p.ndim == 2]), torch.optim.AdamW([p for p in params if p.ndim != 2])]


OPTIMIZERS = {
    "AdamW": lambda params: [torch.optim.AdamW(params, 0.01)],
    "Adafactor": lambda params: [torch.optim.Adafactor(params)],
    "L-BFGS": lambda params: [torch.optim.LBFGS(params, 0.1, max_iter=2)],
    "unknown": lambda params: [Unknown(params)],
}


def train(model, optimizers, steps):
    def closure():
        model.zero_grad()
        loss = (model(randn(4, 6)) - 1).square().mean()
        loss.backward()
        return loss

    for optimizer in optimizers * steps:
        optimizer.step(closure)
    model.zero_grad()


def parallel(mesh, make=mlp, meta=False, types=TYPES):
    with torch.device("meta" if meta else "cpu"):
        model = build(make) if not meta else make().double()
    return sl.parallelize(model, types, fsdp="dp", mesh=mesh)


def whole(model):
    return {n: w.full() if isinstance(w, sl.Sharded) else w for n, w in model.state_dict().items()}


def one_device(name, steps, make=mlp):
    model = build(make)
    train(model, OPTIMIZERS[name](model.parameters()), steps)
    return model.state_dict()


def resume(mesh, name, folder):
    make_mesh = getattr(sl.Mesh, mesh.backend.kind)
    model = parallel(make_mesh(BEFORE))
    train(model, optimizers := OPTIMIZERS[name](model.parameters()), 2)
    sl.save_checkpoint(folder, model, optimizers, extra={"step": 2})
    model = parallel(mesh, meta=True)
    optimizers = OPTIMIZERS[name](model.parameters())
    assert sl.load_checkpoint(folder, model, optimizers) == {"step": 2}
    if name == "unknown":
        # State of another shape than its parameter's stays split.
        assert optimizers[0].state[model[0].weight]["recent"][0].shards[0].numel() < 2 * 9 * 6
    train(model, optimizers, 2)
    torch.testing.assert_close(whole(model), one_device(name, 4))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_resumes_on_another_mesh(on_four, name, tmp_path):
    on_four(resume, name, tmp_path)


def test_muon_and_adamw_resume_together(tmp_path):
    # Muon orthogonalises in bfloat16, where the order of a sum shows. So only the same mesh continues exactly.
    models = [parallel(sl.Mesh.simulated(shape)) for shape in (BEFORE, BEFORE, AFTER)]
    saved, same, other = ((model, muon_and_adamw(model.parameters())) for model in models)
    train(*saved, 2)
    sl.save_checkpoint(tmp_path, *saved)
    for run in (same, other):
        sl.load_checkpoint(tmp_path, *run)
    momenta = [[state["momentum_buffer"].full() for state in muon.state.values()] for _, (muon, _) in (saved, other)]
    torch.testing.assert_close(*momenta, rtol=0, atol=0)
    for run in (saved, same):
        train(*run, 1)
    torch.testing.assert_close(whole(same[0]), whole(saved[0]), rtol=0, atol=0)


def resume_by_pytorchs_functions(mesh, name, folder):
    def state_of(model):
        optimizers = OPTIMIZERS[name](model.parameters())
        return optimizers, lambda: dict(zip(("model", "optim"), get_state_dict(model, optimizers)))

    model = parallel(getattr(sl.Mesh, mesh.backend.kind)(BEFORE))
    optimizers, state = state_of(model)
    train(model, optimizers, 2)
    dcp.save(state(), checkpoint_id=folder / "named")
    dcp.save({"model": model.state_dict(), "optim": optimizers[0].state_dict()}, checkpoint_id=folder / "plain")
    for route in ("set_state_dict", "load_state_dict", "load_checkpoint"):
        model = parallel(mesh)
        optimizers, state = state_of(model)
        if route == "set_state_dict":
            dcp.load(loaded := state(), checkpoint_id=folder / "named")
            set_state_dict(model, optimizers, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
        elif route == "load_state_dict":
            train(model, optimizers, 1)
            loaded = {"model": model.state_dict(), "optim": optimizers[0].state_dict()}
            dcp.load(loaded, checkpoint_id=folder / "plain")
            optimizers[0].load_state_dict(loaded["optim"])
        else:
            sl.load_checkpoint(folder / "named", model, optimizers)
        train(model, optimizers, 1)
        torch.testing.assert_close(whole(model), one_device(name, 3))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_pytorchs_own_state_dicts_resume_on_another_mesh(on_four, name, tmp_path):
    on_four(resume_by_pytorchs_functions, name, tmp_path)


def test_a_parallel_module_and_a_sharded_module_read_each_others_checkpoints(tmp_path):
    for step, kind in enumerate([sl.parallelize, sl.shard_module, sl.parallelize, sl.shard_module]):
        model = kind(build(mlp), TYPES, fsdp="dp", mesh=sl.Mesh.simulated(BEFORE if step % 2 else AFTER))
        optimizers = OPTIMIZERS["AdamW"](model.parameters())
        assert not step or sl.load_checkpoint(tmp_path, model, optimizers[0]) == step
        train(model, optimizers, 1)
        sl.save_checkpoint(tmp_path, model, optimizers[0], step + 1)
    torch.testing.assert_close(whole(model), one_device("AdamW", 4))


@pytest.mark.cpu_only("the stored run drew its random numbers on the CPU")
def test_a_parallel_module_resumes_a_run_of_the_first_release():
    reference = released.Net()
    torch.manual_seed(released.SEED)
    released.train(reference, released.make_optimizer(reference), range(4))
    model = sl.parallelize(released.Net(), fsdp="dp", mesh=sl.Mesh.simulated({"dp": 3}), rng="whole")
    optimizer = torch.optim.AdamW(model.parameters())
    extra = sl.load_checkpoint(pathlib.Path(released.__file__).parent / "stored" / "checkpoint_whole", model, optimizer)
    released.train(model, optimizer, range(extra["step"], 4))
    torch.testing.assert_close(whole(model), reference.state_dict())


class Counting(nn.Tanh):
    """Its extra state has another form once it has been used."""

    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def wrapped():
    first, _, last = mlp()
    return nn.Sequential(checkpoint_wrapper(first), Counting(), last)


def test_hooks_extra_state_and_a_plain_parameter_resume(tmp_path):
    def start(shape):
        model = parallel(sl.Mesh.simulated(shape), wrapped) if shape else build(wrapped)
        model[2].bias = nn.Parameter(torch.ones(6, dtype=torch.float64))
        return model, OPTIMIZERS["AdamW"](model.parameters())

    saved, resumed, reference = start(BEFORE), start(AFTER), start(None)
    train(*saved, 2)
    saved[0][1].notes = notes = {3: [torch.arange(4)], "none": {}}
    path = sl.save_checkpoint(tmp_path, *saved)
    assert "optimizer.state.0.weight.exp_avg" in dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    sl.load_checkpoint(tmp_path, *resumed)
    torch.testing.assert_close(resumed[0][1].notes, notes)
    resumed[0][1].notes = None
    train(*resumed, 1)
    train(*reference, 3)
    torch.testing.assert_close(whole(resumed[0]), reference[0].state_dict())


def stored_upside_down():
    def flip(module, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].flip(0).T

    def flip_back(module, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T.flip(0)

    model = mlp()
    model[0].register_state_dict_post_hook(flip)
    model[0].register_load_state_dict_pre_hook(flip_back)
    return model


@pytest.mark.parametrize("route", ["checkpoint", "safetensors"])
def test_weights_load_through_hooks_that_change_them(route, tmp_path):
    plain, model = build(stored_upside_down), parallel(sl.Mesh.simulated(BEFORE), stored_upside_down, meta=True)
    if route == "checkpoint":
        sl.save_checkpoint(tmp_path, parallel(sl.Mesh.simulated(AFTER), stored_upside_down))
        sl.load_checkpoint(tmp_path, model)
    else:
        save_file({name: w.contiguous() for name, w in plain.state_dict().items()}, tmp_path / "model.safetensors")
        assert sl.load_safetensors(model, tmp_path) == ([], [])
    torch.testing.assert_close([p.full() for p in model.parameters()], list(plain.parameters()), rtol=0, atol=0)


def test_a_tied_model_on_the_meta_device_loads_what_save_pretrained_wrote(tmp_path):
    plain = build(gpt2, vocab_size=37)
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = gpt2(vocab_size=37).double()
    with pytest.raises(sl.ShardTypeError, match=r"(?s)on the meta device.*sl\.parallelize"):
        sl.load_safetensors(model, tmp_path)
    sl.parallelize(model, TENSOR_PARALLEL[gpt2], INPUTS, "dp", sl.Mesh.simulated(BEFORE))
    with pytest.raises(sl.ShardTypeError, match="Nothing has been loaded into"):
        sl.save_checkpoint(tmp_path / "run", model)
    assert sl.load_safetensors(model, tmp_path) == ([], [])
    torch.testing.assert_close(whole(model), plain.state_dict(), rtol=0, atol=0)


def test_mistakes_are_refused_before_anything_is_loaded(tmp_path):
    saved, model = (parallel(sl.Mesh.simulated(AFTER)) for _ in range(2))
    train(saved, optimizers := OPTIMIZERS["AdamW"](saved.parameters()), 1)
    sl.save_checkpoint(tmp_path, saved, optimizers)
    for mistake, message in [
        (lambda: sl.load_checkpoint(model, tmp_path), r"reads like sl\.load_checkpoint\(folder, module\)"),
        (lambda: sl.load_safetensors(tmp_path, model), r"reads like sl\.load_safetensors\(module, path\)"),
        (lambda: sl.load_checkpoint(tmp_path, mlp()), "no sharded weight"),
        (lambda: sl.load_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters())), "another kind"),
        (lambda: sl.load_checkpoint(tmp_path, model, torch.optim.AdamW(model[0].parameters())), r"differ in 2\.bias"),
        (lambda: sl.load_checkpoint(tmp_path, model, optimizers), "no parameter of this"),
    ]:
        with pytest.raises(sl.ShardTypeError, match=message):
            mistake()
    torch.testing.assert_close(whole(model), build(mlp).state_dict())
