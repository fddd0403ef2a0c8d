import torch, torch.nn.functional as F, shardlang as sl

@sl.shard_fn
def mlp(x: "<dp: V, tp: S(-1)>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<dp: V, tp: S(-1)>":
    return F.linear(F.gelu(F.linear(x, w1)), w2)

with sl.Mesh.simulated({"dp": 2, "tp": 2}):  # under torchrun: sl.Mesh.distributed
    torch.manual_seed(0)  # every process makes the same whole tensors
    x = sl.shard(torch.randn(8, 16), "<dp: S(0), tp: S(-1)>")
    w1 = sl.shard(torch.randn(64, 16, requires_grad=True), "<tp: S(0)>")
    w2 = sl.shard(torch.randn(16, 64, requires_grad=True), "<tp: S(1)>")
    print(mlp.plan(x, w1, w2))  # each collective, with its bytes, source line and reason
    loss = sl.shard_fn(lambda y: sl.all_reduce(y.square().mean(), "dp", op="mean"))
    loss(mlp(x, w1, w2)).backward()
    print(w1.grad.type)  # <dp: I, tp: S(0)>
