"""A mixture of experts that drops and pads no token: each travels to the ranks that hold its experts, and back.

python -m shardlang.examples.experts
torchrun --nproc-per-node 4 -m shardlang.examples.experts
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import shardlang as sl
from shardlang.examples import demonstration, launch

Split = Annotated[Tensor, "<ep: S(0)>"]


def experts(rows: Tensor, counts: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """One rank's experts. The first `counts[0]` rows are for its first expert, and so on."""
    return sl.grouped_matmul(F.gelu(sl.grouped_matmul(rows, counts, up)), counts, down)


@sl.shard_fn
def mixture(x: Split, router: Tensor, up: Split, down: Split, top_k: int = 2) -> Split:
    """The gated sum of each token's experts.

    `x` is [tokens, width], `router` [width, experts], `up` [experts, width, hidden], and `down` the reverse.
    """
    gates, choices = (x @ router).softmax(-1).topk(top_k)
    return sl.route(experts, x, choices, up, down, gates=gates)


def reference(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top_k: int = 2) -> Tensor:
    """The same, one expert at a time."""
    gates, choices = (x @ router).softmax(-1).topk(top_k)
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        rows, places = (choices == expert).nonzero().T
        out = out.index_add(0, rows, gates[rows, places, None] * (F.gelu(x[rows] @ up[expert]) @ down[expert]))
    return out


if __name__ == "__main__":
    mesh = demonstration.command_line_mesh("experts", "ep", __doc__)
    count = 2 * mesh.shape["ep"]
    tensors = demonstration.random_tensors(mesh, (61, 16), (16, count), (count, 16, 32), (count, 32, 16))
    demonstration.demonstrate(mixture, reference, mesh, *tensors)
    launch.finish()
