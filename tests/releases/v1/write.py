"""Wrote `stored/`, `programs/` and `api.json` with release 0.1.0. They stand for users' files, so never rewrite them.

It ran in this folder, on PyTorch 2.13, as `PYTHONPATH=<a checkout of b434cdd> python write.py`. The tests import the
model and the tensors from here.
"""

import argparse
import inspect
import json
import pathlib
import pickle
import re
import runpy
from unittest import mock

import torch
from torch import nn

import shardlang as sl

SHAPE = {"dp": 2, "tp": 2}
SEED = 7
SAVED_AT = 2
EXAMPLES = ("experts", "finetune", "pipeline", "ring_attention", "transformer")
# Members that the manual does not describe, and that are therefore not public.
INTERNAL = {"Sharded.cotangent", "Sharded.in_layout", "Sharded.seeds", "Sharded.spec", "Type.of"}
MACHINERY = {"__init__", "__getattr__", "__setattr__", "__reduce_ex__", "__copy__", "__deepcopy__"}

# A plan records its source file's name, which must not be that of a real file.
PLANNED = """\
@sl.shard_fn
def product(x: "<dp: S(0)>", w: "<tp: S(0)>") -> "<tp: I>":
    return x @ w

@sl.shard_fn
def gather(x: "<dp: S(0), cp: S(1)>") -> "<dp: R>":
    return x
"""


def numbers(*shape):
    """A tensor whose elements all differ."""
    return torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float64).reshape(shape)


class Net(nn.Module):
    """Has uneven shards, a fused projection, a buffer that changes, and a random op."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 10, dtype=torch.float64), nn.Linear(5, 3, dtype=torch.float64)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        for parameter in self.parameters():
            parameter.data = numbers(*parameter.shape).sin()

    def forward(self, x):
        self.calls += 1
        gate, value = self.up(x).chunk(2, -1)
        # Unlike dropout's, these draws are the same on every processor.
        return self.down(gate.tanh() * value * torch.rand_like(value)).square().mean()


def shard_net(mesh, rng):
    types = {"up.*": "<tp: S(0, blocks=2)>", "down.weight": "<tp: S(1)>"}
    return sl.shard_module(Net(), types, {"x": "<dp: S(0)>"}, fsdp="dp", mesh=mesh, rng=rng)


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, betas=(0.8, 0.9), weight_decay=0.1)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model((numbers(5, 3) + step).cos()).backward()
        optimizer.step()


def seeded_mesh():
    mesh = sl.Mesh.simulated(SHAPE)
    mesh.manual_seed(SEED)
    return mesh


def write_training(folder):
    for rng in ("local", "whole"):
        model = shard_net(seeded_mesh(), rng)
        optimizer = make_optimizer(model)
        train(model, optimizer, range(SAVED_AT))
        extra = {"step": SAVED_AT, "loader": {"name": "données", "order": torch.tensor([2, 0, 1])}}
        extra |= {"type": sl.Type("<tp: S(0, blocks=2)>"), "scale": sl.shard(numbers(3), "<dp: S(0)>", model.mesh)}
        model.save_checkpoint(folder / f"checkpoint_{rng}", optimizer, extra=extra)
    state = {"params": dict(model.params), "full": model.full_state_dict(), "random": model.random_state_dict()}
    torch.save(state | {"optimizer": optimizer.state_dict(), "mesh": model.mesh}, folder / "training.pt")


def write_values(folder):
    scope = {"sl": sl}
    exec(compile(PLANNED, "model.py", "exec"), scope)
    with sl.Mesh.simulated(SHAPE) as mesh:
        leaf = sl.shard(numbers(5, 4).requires_grad_(), "<dp: S(0), tp: R>")
        leaf.full().square().sum().backward()
        values = {
            "split": sl.shard(numbers(5, 3).float(), "<dp: S(0), tp: S(1)>"),
            "nested": sl.shard(numbers(5).long(), "<tp: S(0), dp: S(0)>"),
            "blocks": sl.shard(numbers(2, 8).bfloat16(), "<dp: R, tp: S(-1, blocks=(2, 1, 1))>"),
            "partial": sl.from_local([numbers(3) * scale for scale in (3, -1, 3, -1)], "<tp: P>"),
            "ragged": sl.from_local([numbers(rows, 2) for rows in (3, 3, 1, 1)], "<dp: V>"),
            "scalar": sl.shard(torch.tensor(2.5), "<>"),
            "leaf": leaf,
            "gradient": leaf.grad,
        }
        torch.save(values, folder / "sharded.pt")
        torch.save(sl.Type("<tp: S(-1, blocks=(4, 1, 1)), DP: V, cp: *>"), folder / "type.pt")
        product = scope["product"].plan(numbers(6, 4), numbers(4, 2).requires_grad_())
        # Only a plan without PyTorch's ops pickles.
        plans = [scope["gather"].plan(sl.shard(numbers(6, 4).requires_grad_(), "<dp: S(0)>")) for _ in range(2)]
        repr(plans[1]), plans[1].code
    abstract = sl.Mesh.abstract({"dp": 128, "tp": 8})
    pickles = {
        "mesh": mesh,
        "abstract_mesh": abstract,
        "abstract_value": sl.shard(torch.empty(256, 16, device="meta"), "<dp: S(0), tp: S(1)>", abstract),
        "placements": list(sl.Type("<a: I, b: R, c: P, d: V, e: S(1, blocks=3), f: *>").values()),
        "error": sl.ShardTypeError("The cause.\nThe fix."),
        "collectives": product.collectives,
        "estimate": product.estimate({"dp": 8.0, "tp": 16.0}),
        "plan": plans[0],
        "printed_plan": plans[1],
    }
    for name, value in pickles.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value))


def write_programs(folder, checkout):
    for page in [checkout / "README.md", *(checkout / "docs").glob("*.md")]:
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            (folder / f"{page.stem.lower()}.py").write_text("\n".join(blocks))


def parameters(function):
    """The name, the kind and the default, if any, of each parameter."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])] for p in found]


def public_names():
    """Each public name, with its parameters if it is called."""
    names = {name: getattr(sl, name) for name in sl.__all__}
    names |= {f"testing.{name}": getattr(sl.testing, name) for name in sl.testing.__all__}
    for name, owner in list(names.items()):
        for key, member in vars(owner).items() if inspect.isclass(owner) else ():
            if key[0] != "_" or (key.endswith("__") and inspect.isfunction(member) and key not in MACHINERY):
                names[f"{name}.{key}"] = getattr(owner, key)
    # Of the classes, users construct only `Type`, and they reach other special methods through operators.
    called = {name for name, value in names.items() if inspect.isfunction(value) and "__" not in name} | {"Type"}
    return {name: parameters(names[name]) if name in called else None for name in sorted(names.keys() - INTERNAL)}


def command_line(example):
    """The parser of `python -m shardlang.examples.<example>`, which is stopped before it does any work."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            runpy.run_module(f"shardlang.examples.{example}", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def write_api(path):
    flags = {
        example: {action.option_strings[-1]: [action.nargs, action.default] for action in parser._actions[1:]}
        for example, parser in zip(EXAMPLES, map(command_line, EXAMPLES))
    }
    sections = []
    for title, entries in {"names": public_names(), "flags": flags}.items():
        lines = ",\n".join(f'    "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        sections.append(f'  "{title}": {{\n{lines}\n  }}')
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    # A checkpoint records its folder's path, so these are relative.
    stored, programs = pathlib.Path("stored"), pathlib.Path("programs")
    stored.mkdir()
    programs.mkdir()
    write_training(stored)
    write_values(stored)
    write_programs(programs, pathlib.Path(sl.__file__).parent.parent)
    write_api(pathlib.Path("api.json"))
