"""Train a small byte-level Llama with data, tensor and sequence parallelism and fully sharded weights.

python -m shardlang.examples.transformer --steps 20
torchrun --nproc-per-node 4 -m shardlang.examples.transformer --steps 20
"""

import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import shardlang as sl
from shardlang.examples import launch, llama, options, text
from shardlang.examples.launch import say

BATCH_SIZE = 8
LENGTH = 64
# Sums taken in another order differ by about 1e-6 in float32; a missing term differs by about 1.
TOLERANCE = 1e-4


def difference_from_one_device(
    whole: llama.Params, params: llama.Params, loss: sl.Sharded, batch: Sequence[Tensor], config: llama.Config
) -> float:
    """The largest relative error in `loss` and in the gradients of `params`. All ranks call it."""
    expected = llama.loss(whole, *batch, config)
    expected.backward()
    sharded = llama.named(params)
    pairs = [(loss.detach().full(), expected.detach())]
    pairs += [(sharded[name].grad.full(), weight.grad) for name, weight in llama.named(whole).items()]
    return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max().item()


def train(mesh: sl.Mesh, config: llama.Config, data: Iterator[tuple[Tensor, Tensor]], steps: int) -> list[float]:
    """Take `steps` steps of AdamW, check the first against one device, and return the losses."""
    whole = llama.init(config, device=mesh.device)
    params = sl.shard(whole, llama.storage_types(config), mesh=mesh)
    optimizer = torch.optim.AdamW(sl.local_tensors(params), lr=3e-3, betas=(0.9, 0.95))
    size = sum(weight.numel() for weight in llama.named(whole).values())
    say(mesh, f"Training {size:,} parameters on {launch.describe(mesh)} on {mesh.device}.\n")

    losses = []
    for step in launch.progress(mesh, range(1, steps + 1)):
        batch = [part.to(mesh.device) for part in next(data)]
        tokens, targets = sl.shard(batch, llama.BATCH, mesh=mesh)
        if step == 1:
            say(mesh, f"{llama.loss.plan(params, tokens, targets, config)}\n")
        loss = llama.loss(params, tokens, targets, config)
        loss.backward()
        if step == 1:
            error = difference_from_one_device(whole, params, loss, batch, config)
            if not error <= TOLERANCE:
                sys.exit(f"The first step differs from one device: relative error {error:.1e}.")
            say(mesh, f"The first step matches one device in loss and gradients (relative error {error:.1e}).")
        sl.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step in (1, steps) or step % max(1, steps // 20) == 0:
            say(mesh, f"step {step:>{len(str(steps))}}/{steps}  loss {losses[-1]:.4f}")
    return losses


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Run the command, and return the loss of each step."""
    parser = options.command("transformer", __doc__)
    parser.add_argument("--steps", type=options.count, default=20, help="training steps (default: 20)")
    parser.add_argument("--text", metavar="FILE", help="text to learn (default: Python's help topics)")
    parser.add_argument("--mesh", nargs="+", metavar="AXIS=SIZE", help="such as tp=4 (default: dp=2,tp=2)")
    args = parser.parse_args(argv)
    try:
        data = text.batches(text.byte_tokens(text.read_text(args.text)), BATCH_SIZE, LENGTH)
        mesh = options.make_mesh(args.mesh and " ".join(args.mesh))
    except (ValueError, sl.ShardTypeError) as error:
        parser.error(str(error))
    return train(mesh, llama.Config(), data, args.steps)


if __name__ == "__main__":
    main()
    launch.finish()
