"""Times kernels and collectives on this machine, to find the figures of its `Cluster`."""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist
import torch.nn.functional as F

from shardlang import compat
from shardlang.errors import refuse
from shardlang.graph.flops import attention_flops

_ROUNDS = 9
_CHAIN = 32
_LAYERS = 6

Benchmark = tuple[Callable[[], Any], float]
"""A function to time, and how many operations, bytes or launches one call of it stands for."""


@attrs.frozen
class _Sizes:
    """Large enough to reach a device's rates, and typical of the models that it trains."""

    width: int
    length: int
    head: int
    elements: int
    message: int
    repeats: int


_SIZES = {"cpu": _Sizes(512, 256, 64, 2**18, 2**20, 1), "cuda": _Sizes(8192, 4096, 128, 2**24, 2**26, 4)}


def measured_figures(device: Any, gpus_per_node: int | None, clock: Callable[[], float]) -> dict[str, Any]:
    """The arguments of a `Cluster`. Its rates are those that were reached, so most efficiencies are 1."""
    device, ranks = _device(device), dist.get_world_size() if dist.is_initialized() else 1
    local = min(int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), ranks) if gpus_per_node is None else gpus_per_node
    if type(local) is not int or local < 1 or ranks % local:
        raise refuse(f"gpus_per_node must divide the number of ranks, which is {ranks}, but is {local!r}.")
    sizes, on_gpu = _SIZES[device.type], device.type == "cuda"
    usual = torch.bfloat16 if on_gpu else torch.float32
    with compat.plain_eager():
        benchmarks = {
            "flops": _matmuls(sizes.width, torch.bfloat16, device),
            "float32_flops": _matmuls(sizes.width // (2 if on_gpu else 1), torch.float32, device),
            "attention": _attention(sizes.length, sizes.head, usual, device),
            "memory_bandwidth": _products(sizes.elements, device),
            "launches": _launches(device),
        }
        groups = _groups(ranks, local)
        for link, group in groups.items():
            benchmarks[f"{link} small"] = _all_reduce(1, group, device)
            benchmarks[f"{link} large"] = _all_reduce(sizes.message, group, device)
        seconds = _timed(benchmarks, device, sizes.repeats, clock)
    rates = {name: benchmarks[name][1] / seconds[name] for name in benchmarks}
    figures: dict[str, Any] = {name: rates[name] for name in ("flops", "float32_flops", "memory_bandwidth")}
    figures["attention_efficiency"] = min(rates["attention"] / rates["flops" if on_gpu else "float32_flops"], 1.0)
    figures["launch"] = 1 / rates["launches"]
    for link in groups:
        small, large = seconds[f"{link} small"], seconds[f"{link} large"]
        figures[f"{link}_bandwidth"] = benchmarks[f"{link} large"][1] / (large - min(small, large / 2))
        # An all-reduce makes two hops for each other rank. The first link's time for them counts as `latency`.
        hops = 2 * (dist.get_world_size(groups[link]) - 1)
        figures[f"{link}_latency"] = max(small - figures.setdefault("latency", small), 0.0) / hops
    memory = torch.tensor([_memory(device, local)], device=device)
    if ranks > 1:
        dist.all_reduce(memory, dist.ReduceOp.MIN)
    return {
        "gpu": f"measured {torch.cuda.get_device_name(device) if on_gpu else 'CPU'}",
        "nodes": ranks // local,
        "gpus_per_node": local,
        "memory": int(memory),
        "asynchronous": on_gpu,
        **dict.fromkeys(("matmul_efficiency", "memory_efficiency", "link_efficiency"), 1),
        **{name: float(f"{figure:.3g}") for name, figure in figures.items()},
    }


def _device(given: Any) -> torch.device:
    available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    name = available[-1] if given is None else str(given).strip().lower()
    if name.partition(":")[0] not in available:
        raise refuse(f"The device to measure must be {' or '.join(map(repr, available))} here, but is {given!r}.")
    return torch.device(name)


def _memory(device: torch.device, local_ranks: int) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // local_ranks


def _groups(ranks: int, local: int) -> dict[str, Any]:
    """This rank's group on each link that the job has. All groups of a link run at once, as in a step."""
    if local in (1, ranks):
        return {} if ranks == 1 else {"node" if local == ranks else "network": dist.group.WORLD}
    grid = torch.arange(ranks, device="cpu").view(-1, local)
    members = {"node": grid.tolist(), "network": grid.T.tolist()}
    return {link: dist.new_subgroups_by_enumeration(groups)[0] for link, groups in members.items()}


def _timed(
    benchmarks: dict[str, Benchmark], device: torch.device, repeats: int, clock: Callable[[], float]
) -> dict[str, float]:
    """The median seconds of each, on the slowest rank. They take turns, and the first round warms them up."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return clock()

    def turn(run: Callable[[], Any]) -> float:
        # The untimed call fills the caches, and a collective's also waits for the other ranks.
        run()
        start = now()
        for _ in range(repeats):
            run()
        return (now() - start) / repeats

    rounds = [[turn(run) for run, _ in benchmarks.values()] for _ in range(_ROUNDS)]
    medians = torch.tensor([statistics.median(own) for own in zip(*rounds)], dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(medians, dist.ReduceOp.MAX)
    return dict(zip(benchmarks, medians.tolist()))


def _random(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Zeros would draw less power than real data, and run faster. The user's random stream is left alone."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=dtype, device=device, requires_grad=True)


def _both_passes(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Callable[[], Any]:
    gradient = forward(*inputs).detach()
    return lambda: torch.autograd.grad(forward(*inputs), inputs, gradient)


def _matmuls(width: int, dtype: torch.dtype, device: torch.device) -> Benchmark:
    # Most CPUs emulate 16-bit products, slowly.
    width //= 4 if device.type == "cpu" and dtype.itemsize == 2 else 1
    x, weight = (_random(device, dtype, width, width) for _ in range(2))
    # As in a model, each layer has a weight of its own, which is not in a cache.
    weights = [(weight.detach() / width**0.5).requires_grad_() for _ in range(_LAYERS)]
    return _both_passes(lambda *chain: functools.reduce(F.linear, chain), x, *weights), _LAYERS * 3 * 2 * width**3


def _attention(length: int, head: int, dtype: torch.dtype, device: torch.device) -> Benchmark:
    heads = length // 16
    query, key, value = (_random(device, dtype, 1, heads, length, head) for _ in range(3))
    run = _both_passes(functools.partial(F.scaled_dot_product_attention, is_causal=True), query, key, value)
    return run, sum(attention_flops(heads * length * (length + 1) // 2, query, key, value))


def _products(elements: int, device: torch.device) -> Benchmark:
    """A chain of elementwise ops, whose results are saved as activations are, and so do not stay in a cache."""
    factors = [_random(device, torch.float32, elements).sign().detach().requires_grad_() for _ in range(_CHAIN + 1)]
    run = _both_passes(lambda *factors: functools.reduce(torch.mul, factors), *factors)
    # Each product is one kernel in forward and two in backward, and each of those moves three tensors.
    return run, _CHAIN * 3 * 3 * factors[0].nbytes


def _launches(device: torch.device) -> Benchmark:
    return _products(1, device)[0], _CHAIN * 3


def _all_reduce(elements: int, group: Any, device: torch.device) -> Benchmark:
    ranks, x = dist.get_world_size(group), torch.zeros(elements, dtype=torch.float32, device=device)
    return functools.partial(dist.all_reduce, x, group=group), 2 * (ranks - 1) / ranks * x.nbytes
