"""A mixture of experts: tokens travel to the ranks that hold their experts, in buffers of a fixed capacity.

python -m shardlang.examples.experts
torchrun --nproc-per-node 4 -m shardlang.examples.experts
"""

import functools
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import shardlang as sl
from shardlang.examples import demonstration, launch

Split = Annotated[Tensor, "<ep: S(0)>"]


def route(x: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Each token's gates and experts, both of shape [tokens, top_k]."""
    gates, chosen = (x @ router).softmax(-1).topk(top_k)
    return gates, chosen


@sl.shard_fn
def mixture(x: Split, router: Tensor, up: Split, down: Split, capacity: int, top_k: int = 2) -> Split:
    """The gated sum of each token's experts. An expert takes the first `capacity` tokens that each rank sends it.

    `x` is [tokens, width], `router` [width, experts], `up` [experts, width, hidden], and `down` the reverse.
    """
    tokens, experts = len(x), len(up)
    if experts % sl.axis_size("ep"):
        raise ValueError(f"{experts} experts do not divide among {sl.axis_size('ep')} ranks")
    x, up, down = (sl.reinterpret(tensor, "<ep: V>") for tensor in (x, up, down))
    gates, chosen = route(x, router, top_k)
    chosen = chosen.flatten()
    place = F.one_hot(chosen, experts).cumsum(0).gather(1, chosen[:, None])[:, 0] - 1
    # Every token past its expert's capacity goes to one spare slot, which is never sent and comes back as zeros.
    slots = torch.where(place < capacity, chosen * capacity + place, experts * capacity)
    sent = x.new_zeros(experts * capacity + 1, x.shape[1]).index_add(0, slots, x.repeat_interleave(top_k, 0))

    inbox = sl.all_to_all(sent[:-1].unflatten(0, (experts, capacity)), "ep", split_dim=0, concat_dim=1)
    answers = sl.all_to_all(F.gelu(inbox @ up) @ down, "ep", split_dim=1, concat_dim=0)

    picked = F.pad(answers.flatten(0, 1), (0, 0, 0, 1))[slots].unflatten(0, gates.shape)
    return sl.reinterpret((picked * gates[..., None]).sum(1), "<ep: S(0)>", size=tokens)


def reference(
    x: Tensor, router: Tensor, up: Tensor, down: Tensor, capacity: int, top_k: int = 2, *, ranks: int
) -> Tensor:
    """The same, one expert at a time and with shapes that depend on values."""
    gates, chosen = route(x, router, top_k)
    out = torch.zeros_like(x)
    for group in torch.arange(len(x), device=x.device).chunk(ranks):
        for expert in range(len(up)):
            rows, choices = (chosen[group] == expert).nonzero()[:capacity].T
            rows = group[rows]
            out = out.index_add(0, rows, gates[rows, choices, None] * (F.gelu(x[rows] @ up[expert]) @ down[expert]))
    return out


if __name__ == "__main__":
    mesh = demonstration.command_line_mesh("experts", "ep", __doc__)
    ranks = mesh.shape["ep"]
    tensors = demonstration.random_tensors(mesh, (61, 16), (16, 2 * ranks), (2 * ranks, 16, 32), (2 * ranks, 32, 16))
    demonstration.demonstrate(mixture, functools.partial(reference, ranks=ranks), mesh, *tensors, 5)
    launch.finish()
