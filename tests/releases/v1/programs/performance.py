import torch
import shardlang as sl

def layers(x: "<dp: S(0)>", weights: "<dp: R>"):
    for weight in weights:
        x = (x @ weight).tanh()
    return x.sum()

with sl.Mesh.abstract({"dp": 64}):
    x = sl.shard(torch.empty(256, 4096, device="meta"), "<dp: S(0)>")
    weights = sl.shard([torch.empty(4096, 4096, device="meta", requires_grad=True) for _ in range(16)], "<dp: S(0)>")
    freed, kept = (sl.shard_fn(layers, regather_weights=on).plan(x, weights) for on in (True, False))

assert freed.peak_bytes < kept.peak_bytes / 2 and len(freed.collectives) > len(kept.collectives)
