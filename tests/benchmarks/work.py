"""The work that is timed, forward and backward through a 4-layer decoder, and shardlang's way to do it."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

import shardlang as sl
from shardlang.examples import llama

# The sequence length that goes with each width. The last is meant for a GPU.
LENGTHS = {64: 16, 256: 128, 1024: 128, 4096: 2048}


@attrs.frozen
class Work:
    """Whole weights and an input, the same in every process. Contenders copy their shares."""

    config: llama.Config
    layers: list[dict[str, Tensor]]
    x: Tensor


@attrs.frozen
class Contender:
    """`step` runs forward and backward. `results` runs it too, and gives the whole loss and gradients."""

    step: Callable
    results: Callable
    autocast: bool = False
    """Whether it computes in bfloat16 although its loss is float32."""


def make_config(width, sequence_parallel=False, layers=4):
    heads = max(8, width // 64)
    return llama.Config(
        width=width,
        hidden=width * 11 // 4,
        layers=layers,
        heads=heads,
        kv_heads=heads // 2,
        sequence_parallel=sequence_parallel,
    )


def make_work(width, device, batch=2, sequence_parallel=False, layers=4, length=None):
    config = make_config(width, sequence_parallel, layers)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x = torch.randn(batch, length or LENGTHS[width], width, generator=torch.Generator().manual_seed(1))
    return Work(config, llama.init(config, dtype=dtype, device=device)["layers"], x.to(device, dtype))


def leaves(layers):
    return [weight for weights in layers for weight in weights.values()]


def copy_layers(work, share=lambda name, weight: weight):
    """New leaves, each a copy of `share(name, whole weight)`."""
    return [
        {name: share(name, w.detach()).contiguous().clone().requires_grad_() for name, w in weights.items()}
        for weights in work.layers
    ]


def training_step(forward, parameters, finish=lambda: None):
    """Clear the gradients, then run forward and backward, in the same way for every contender."""
    parameters = list(parameters)

    def step():
        for parameter in parameters:
            parameter.grad = None
        loss = forward()
        loss.backward()
        finish()
        return loss

    return step


def sharded_loss(work, mesh, fsdp=False, **options):
    """The loss as a `shard_fn`, and its arguments."""
    config = work.config

    # Like its peers, it leaves the loss unreduced over `dp`.
    @sl.shard_fn(**options)
    def loss(layers, x) -> "<dp: P>":
        return llama.decoder(layers, x, config).square().mean()

    layers = sl.shard(work.layers, llama.storage_types(config, fsdp)["layers"], mesh=mesh)
    return loss, (layers, sl.shard(work.x, config.residual, mesh=mesh))


def with_shardlang(work, mesh, fsdp=False, **options):
    loss, (layers, x) = sharded_loss(work, mesh, fsdp, **options)
    step = training_step(lambda: loss(layers, x), sl.local_tensors(layers))
    return Contender(step, lambda: [step().full(), *(weight.grad.full() for weight in leaves(layers))])


def check(contenders, reference):
    """Raise unless every contender gives the loss and the gradients that `reference` does."""
    expected = reference.results()
    tolerance = 5e-2 if reference.autocast or expected[0].dtype == torch.bfloat16 else 1e-4
    for name, contender in contenders.items():
        for index, (ours, theirs) in enumerate(zip(contender.results(), expected, strict=True)):
            error = (ours - theirs).norm() / theirs.norm()
            what = f"gradient {index}" if index else "loss"
            if not error <= tolerance:
                raise AssertionError(f"{name} differs from one device in {what} by {error:.1e}")
