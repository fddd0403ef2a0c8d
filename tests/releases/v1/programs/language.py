import torch, torch.nn.functional as F
import shardlang as sl

sl.set_mesh(sl.Mesh.simulated({"dp": 2, "tp": 2}))
rows = sl.shard(torch.arange(10), "<tp: S(0), dp: S(0)>")
assert [shard.tolist() for shard in rows.shards] == [[0, 1, 2], [5, 6, 7], [3, 4], [8, 9]]

@sl.shard_fn
def column_parallel(x: "<dp: S(0)>", w: "<dp: R, tp: S(0)>"):
    return F.linear(x, w)

w = sl.shard(torch.randn(8, 4, requires_grad=True), "<tp: S(0), dp: S(0)>")
plan = column_parallel.plan(torch.randn(6, 4), w)
assert (plan.collectives[0].kind, plan.collectives[-1].kind) == ("all_gather", "reduce_scatter")

@sl.shard_fn
def mean_of_means(x: "<dp: V>") -> "<dp: I>":
    return sl.all_reduce(x.mean(), "dp", op="mean")

assert mean_of_means(sl.shard(torch.tensor([1.0, 2, 3, 4, 5]), "<dp: S(0)>")).item() == 3.25
