"""A language model in a pipeline: each rank holds a run of layers, and microbatches move from rank to rank.

python -m shardlang.examples.pipeline
torchrun --nproc-per-node 4 -m shardlang.examples.pipeline
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shardlang as sl
from shardlang.examples import demonstration, launch

VOCABULARY, WIDTH = 50, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(x)))


class Model(nn.Module):
    """It knows nothing of stages. Its head shares the embedding's weight."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def demonstrate(mesh: sl.Mesh) -> None:
    """Raises unless a step under 1F1B has the losses and the gradients of one device."""
    torch.manual_seed(0)
    # The layers do not divide among the stages, and the microbatches differ in length.
    reference = Model(2 * mesh.shape["pp"] + 1).double().to(mesh.device)
    batches = [torch.randint(VOCABULARY, (4, length)).to(mesh.device) for length in (9, 9, 5, 7, 9, 6)]

    model = sl.parallelize(copy.deepcopy(reference), mesh=mesh, pipeline="pp")
    step = sl.accumulate(model, schedule="1f1b")
    losses = step(batches)

    expected = sl.accumulate(reference)(batches)
    gradients = [[p.grad for p in each.parameters()] for each in (model, reference)]
    whole = [gradient.full() for gradient in gradients[0] if isinstance(gradient, sl.Sharded)]
    demonstration.compare(mesh, step.plan(batches), [*losses, *whole], [*expected, *gradients[1]])


if __name__ == "__main__":
    demonstrate(demonstration.command_line_mesh("pipeline", "pp", __doc__))
    launch.finish()
