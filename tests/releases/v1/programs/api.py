import torch, torch.nn.functional as F
import shardlang as sl

@sl.shard_fn
def loss(w: "<dp: R>", x: "<dp: S(0)>", y: "<dp: S(0)>"):
    return F.mse_loss(x @ w, y)

x = torch.randn(32, 4)
with sl.Mesh.simulated({"dp": 2}):
    w = sl.shard(torch.zeros(4, 1, requires_grad=True), "<dp: S(0)>")
    optimizer = torch.optim.SGD(sl.local_tensors(w), lr=0.2)
    for step in range(200):
        optimizer.zero_grad()
        loss(w, x, x.sum(1, keepdim=True)).backward()
        sl.clip_grad_norm_(w, 1.0)
        optimizer.step()
    assert torch.allclose(w.full(), torch.ones(4, 1), atol=1e-3)
