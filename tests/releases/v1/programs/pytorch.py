import torch, torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
import shardlang as sl

mesh = sl.Mesh.simulated({"dp": 2, "tp": 2})
sl.set_mesh(mesh)

@sl.shard_fn
def block(x, up: "<tp: S(0)>", down: "<tp: S(1)>"):
    return checkpoint(lambda x: F.linear(F.linear(x, up).relu(), down).tanh(), x, use_reentrant=False)

plan = block.plan(torch.ones(3, 4), torch.ones(8, 4, requires_grad=True), torch.ones(4, 8, requires_grad=True))
assert any(c.phase == "backward" and "checkpoint repeats" in c.reason for c in plan.collectives)

class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return (x - x.mean(-1, keepdim=True)) * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        scaled, centred = grad * scale, x - x.mean(-1, keepdim=True)
        return scaled - scaled.mean(-1, keepdim=True), (grad * centred).sum_to_size(scale.shape)

sl.register_rule(Normalise, "... d, d -> ... d", whole="d")

@sl.shard_fn
def normalise(x: "<dp: S(0), tp: S(1)>", scale):
    return Normalise.apply(x, scale)

sl.testing.check(normalise, torch.randn(5, 6, requires_grad=True), torch.randn(6, requires_grad=True))

@sl.shard_fn(rng="whole")
def drop(x: "<dp: S(0), tp: S(1)>"):
    return F.dropout(x, 0.5)

mesh.manual_seed(7)
sharded = drop(torch.ones(5, 6)).full()
torch.manual_seed(7)
assert torch.equal(sharded, F.dropout(torch.ones(5, 6), 0.5))
