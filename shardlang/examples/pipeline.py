"""A pipeline of uniform stages: each rank holds a run of layers, and microbatches move from rank to rank.

python -m shardlang.examples.pipeline
torchrun --nproc-per-node 4 -m shardlang.examples.pipeline
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import shardlang as sl
from shardlang.examples import demonstration, launch

Layers = Annotated[Tensor, "<pp: S(0)>"]
Whole = Annotated[Tensor, "<pp: I>"]


def layers(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Residual blocks, whose weights are stacked along dimension 0."""
    for w1, w2 in zip(up, down):
        x = x + F.linear(F.gelu(F.linear(x, w1)), w2)
    return x


@sl.shard_fn
def pipeline(microbatches: Whole, up: Layers, down: Layers) -> Whole:
    """`layers` on each of `microbatches`, on GPipe's schedule. Backward is the same schedule in reverse."""
    stages, stage = sl.axis_size("pp"), sl.axis_index("pp")
    if len(up) % stages:
        raise ValueError(f"{len(up)} layers do not make {stages} uniform stages")
    up, down = (sl.reinterpret(weights, "<pp: V>") for weights in (up, down))
    # Converting all microbatches to V at once lets their gradients share one all-reduce.
    microbatches = sl.reinterpret(microbatches, "<pp: V>")
    received = torch.zeros_like(microbatches[0])
    finished: list[Tensor] = []
    for tick in range(len(microbatches) + stages - 1):
        if finished:
            received = sl.ppermute(finished[-1], "pp", [(i, i + 1) for i in range(stages - 1)])
        # Every rank runs the same program, so a stage in the bubble computes something that nothing reads.
        x = torch.where(stage == 0, microbatches[tick], received) if tick < len(microbatches) else received
        finished.append(layers(x, up, down))
    return sl.all_reduce(torch.where(stage == stages - 1, torch.stack(finished[stages - 1 :]), 0), "pp")


if __name__ == "__main__":
    mesh = demonstration.command_line_mesh("pipeline", "pp", __doc__)
    depth = 2 * mesh.shape["pp"]
    tensors = demonstration.random_tensors(mesh, (6, 4, 16), (depth, 32, 16), (depth, 16, 32))
    demonstration.demonstrate(pipeline, layers, mesh, *tensors)
    launch.finish()
