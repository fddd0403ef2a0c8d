"""Simulated steps beside torchtitan's published runs of Llama 3.1 on H100s."""

import csv
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl
from shardlang.simulation.cluster import Cluster
from tests.benchmarks import harness
from tests.simulation.machine import error

GIB = 2**30
POWER = 500 / 700
"""The power limit of these H100s over that of the usual ones. Their peak is taken to fall in proportion."""
aten = torch.ops.aten


class Norm(nn.Module):
    """Unfused, as it was in those runs."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, True) + 1e-5).rsqrt()).to(x.dtype) * self.gain


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, width, heads, kv_heads, hidden):
        super().__init__()
        self.head, self.group = width // heads, heads // kv_heads
        self.first_norm, self.second_norm = Norm(width), Norm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width // n, False) for n in (1, self.group, self.group, 1))
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x, turns):
        normed = self.first_norm(x)
        q, k, v = (linear(normed).unflatten(-1, (-1, self.head)) for linear in (self.q, self.k, self.v))
        q, k = rotated(q, turns), rotated(k, turns)
        k, v = (each.repeat_interleave(self.group, 2) for each in (k, v))
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, layers, width, heads, kv_heads, hidden, vocab, length):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(vocab, width), Norm(width), nn.Linear(width, vocab, False)
        self.layers = nn.ModuleList(Layer(width, heads, kv_heads, hidden) for _ in range(layers))
        self.register_buffer("turns", torch.ones(length, 1, width // heads // 2, dtype=torch.complex64))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, self.turns)
        return self.head(self.norm(x))


def per_op_policy():
    """Keeps attention's results, and those of the first, third, fifth and seventh product of each layer."""
    keeps = itertools.cycle([True, False, True, False, True, False, True])

    def policy(context, op, *args, **kwargs):
        return next(keeps) if op is aten.mm.default else "attention" in op.name()

    return policy


@sl.shard_fn
def cross_entropy(logits, targets: "<dp: S(0)>") -> "<dp: P>":
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def plan_of(run):
    """The loss is a call of its own, because those runs did not compile it."""
    if [run[axis] for axis in ("tp", "pp", "cp")] != ["1"] * 3 or run["tied"] != "0":
        raise ValueError(f"Only fully sharded runs of untied models are rebuilt here, and not this one: {run}")
    sizes = [int(run[name]) for name in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq_len")]
    with torch.device("meta"):
        model = Llama(*sizes)
        tokens = torch.zeros(int(run["dp"]) * int(run["micro_batch"]), sizes[-1], dtype=torch.int64)
    policy = {"selective (per op)": per_op_policy(), "full": "full"}[run["activation_checkpointing"]]
    options = {"param_dtype": torch.bfloat16, "grad_reduce_dtype": torch.float32, "compile": run["compile"] == "1"}
    with sl.Mesh.abstract({"dp": int(run["dp"])}):
        sl.parallelize(model, inputs={"tokens": "<dp: S(0)>"}, fsdp="dp", remat={"layers.*": policy}, **options)
        return sl.accumulate(lambda x: cross_entropy(model(x), x)).plan([tokens] * int(run["grad_accum"]))


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        runs = [run for run in csv.DictReader(file) if "float8" not in run["precision"]]
    rows = []
    for run in runs:
        usual = Cluster("H100", int(run["gpus"]) // 8, memory=95 * GIB, memory_bandwidth=2.4e12)
        plan, limited = plan_of(run), usual.replace(flops=usual.flops * POWER)
        found, at_full_power = (plan.simulate(cluster, "foreach adamw") for cluster in (limited, usual))
        tokens = int(run["micro_batch"]) * int(run["grad_accum"]) * int(run["seq_len"])
        speed, memory = int(run["tokens_s_gpu"]), float(run["memory_per_gpu"])
        rows.append([run["model"], int(run["gpus"]), "yes" if run["compile"] == "1" else "no", speed])
        rows[-1] += [error(tokens / each.seconds, speed) for each in (found, at_full_power)]
        rows[-1] += [f"{memory} GiB", *(error(n / GIB, memory) for n in (found.reserved_bytes, found.peak_bytes))]
    header = ["model", "GPUs", "compiled", "tokens a second for each GPU", "error", "error at 700 W"]
    return harness.table([*header, "reserved", "error", "error of `peak_bytes`"], rows)
