"""Ring attention: each rank keeps its queries, and the keys and values travel round the ranks.

python -m shardlang.examples.ring_attention
torchrun --nproc-per-node 4 -m shardlang.examples.ring_attention
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.examples import demonstration, launch

Sequences = Annotated[Tensor, "<cp: S(-2)>"]


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Attention to one block of keys, and the log of the weight that the block should have among the others."""
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * q.shape[-1] ** -0.5
    # A finite floor keeps a block with nothing visible free of NaN. Its weight still comes out as zero.
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1, keepdim=True)


@sl.shard_fn
def ring_attention(q: Sequences, k: Sequences, v: Sequences, causal: bool = True) -> Sequences:
    """Self-attention over tensors of [..., length, head size]. Other axes may split the batch and the heads."""
    length, ranks, rank = q.shape[-2], sl.axis_size("cp"), sl.axis_index("cp")
    block = -(-length // ranks)
    q, k, v = (sl.reinterpret(x, "<cp: V>") for x in (q, k, v))
    # The last ranks may hold fewer rows, but what travels must have one shape.
    travelling = F.pad(torch.stack([k, v]), (0, 0, 0, block - k.shape[-2]))
    rows = rank * block + torch.arange(q.shape[-2], device=q.device)[:, None]

    def attend_to(travelling: Tensor, step: int) -> tuple[Tensor, Tensor]:
        columns = (rank - step) % ranks * block + torch.arange(block, device=q.device)
        visible = columns <= rows if causal else columns < length
        # The scores are recomputed in backward, so one block of them is alive at a time.
        return checkpoint(attend, q, *travelling, visible, use_reentrant=False)

    out, log_weight = attend_to(travelling, 0)
    for step in range(1, ranks):
        travelling = sl.ppermute(travelling, "cp", [(i, (i + 1) % ranks) for i in range(ranks)])
        part, log_part = attend_to(travelling, step)
        total = torch.logaddexp(log_weight, log_part)
        out, log_weight = out * (log_weight - total).exp() + part * (log_part - total).exp(), total
    return sl.reinterpret(out.to(q.dtype), "<cp: S(-2)>", size=length)


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


if __name__ == "__main__":
    mesh = demonstration.command_line_mesh("ring_attention", "cp", __doc__)
    demonstration.demonstrate(
        ring_attention, reference, mesh, *demonstration.random_tensors(mesh, *[(2, 4, 62, 16)] * 3)
    )
    launch.finish()
