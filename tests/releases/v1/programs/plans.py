import torch, torch.nn.functional as F
import shardlang as sl

@sl.shard_fn
def mlp(x: "<dp: S(0), tp: S(1)>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<dp: S(0), tp: S(1)>":
    h = F.gelu(F.linear(x, w1))
    return F.linear(h, w2)

def plan_on(**sizes):
    with sl.Mesh.abstract(sizes):
        shapes = [(1024, 2048, 4096), (16384, 4096), (4096, 16384)]
        whole = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        return mlp.plan(*sl.shard(whole, ["<dp: S(0), tp: S(1)>", "<tp: S(0)>", "<tp: S(1)>"]))

plan = plan_on(dp=128, tp=8)
print(plan)
assert [c.kind for c in plan.collectives if c.phase == "forward"] == ["all_gather", "reduce_scatter"]

network = {"bandwidth": {"tp": 200e9, "dp": 25e9}, "latency": 5e-6}
times = {tp: plan_on(dp=1024 // tp, tp=tp).estimate(**network) for tp in (1, 2, 4, 8)}
assert min(times, key=times.get) == 8
print(times[8].by_axis)
