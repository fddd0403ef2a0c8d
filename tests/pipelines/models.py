"""Small models and batches for pipelines, and the same step on one device."""

import copy
import datetime

import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl
from tests.hf import architectures

SCHEDULES = ("1f1b", "gpipe", "interleaved", "zero-bubble")
SHORT_TIMEOUT = datetime.timedelta(seconds=3)
VOCABULARY = 38
TENSOR_PARALLEL = {"*.up.*": "<tp: S(0)>", "*.down.weight": "<tp: S(1)>"}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x, mask, first):
        return x + self.down(F.gelu(self.up(self.norm(x + first)))) * mask


class Stack(nn.Module):
    """It has a tied head, a skip connection from the embedding to every block, and a mask that every block reads."""

    def __init__(self, depth=5, width=8):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels=None):
        x = first = self.embed(tokens)
        mask = (tokens != 3)[..., None]
        for block in self.blocks:
            x = block(x, mask, first)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def stack(*args):
    torch.manual_seed(0)
    return Stack(*args).double()


def transformer(kind, layers=4, **changes):
    depth = {"gpt2": "n_layer", "t5": "num_layers", "marian": "encoder_layers"}.get(kind, "num_hidden_layers")
    return architectures.make(kind, **{depth: layers}, **changes).double()


def tokens(*shapes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, shape, generator=generator) for shape in shapes]


def on(mesh, shape):
    return getattr(sl.Mesh, mesh.backend.kind)(shape)


def pair(model, mesh, **options):
    """The model on one device, and a parallel copy."""
    return model.to(mesh.device), sl.parallelize(copy.deepcopy(model), mesh=mesh, **options)


def one_device(loss, batches):
    losses = []
    for batch in batches:
        (each := loss(batch)).backward()
        losses.append(each.detach())
    return losses


def assert_same_gradients(model, reference, tolerance=1e-9):
    found = {name: None if p.grad is None else p.grad.full() for name, p in model.named_parameters()}
    expected = {name: p.grad for name, p in reference.named_parameters()}
    assert any(gradient is not None for gradient in expected.values())
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_same_step(model, reference, loss, batches, schedule="1f1b", tolerance=1e-9):
    """`loss` takes a model and a microbatch."""
    batches = [
        torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(next(reference.parameters()).device), b)
        for b in batches
    ]
    with sl.record() as log:
        found = sl.accumulate(lambda batch: loss(model, batch), schedule)(batches)
    assert all(type(each) is torch.Tensor and not each.requires_grad for each in found)
    expected = one_device(lambda batch: loss(reference, batch), batches)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert_same_gradients(model, reference, tolerance)
    return log.collectives


def on_ranks(check, *args):
    return check(sl.Mesh.distributed({"dp": -1}), *args)
