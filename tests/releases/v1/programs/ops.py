import torch
import torch.nn.functional as F
import shardlang as sl


@sl.shard_fn
def loss(images: "<dp: S(0)>", kernel, targets: "<dp: S(0)>"):
    features = F.batch_norm(F.conv2d(images, kernel), None, None, training=True)
    return F.mse_loss(F.max_pool2d(features, 2), targets)


with sl.Mesh.simulated({"dp": 3}):
    plan = loss.plan(torch.randn(5, 3, 10, 10), torch.randn(4, 3, 3, 3), torch.randn(5, 4, 4, 4))
assert not plan.fallbacks
assert [c.kind for c in plan.collectives] == ["all_reduce"] * 3  # a mean, a variance and the loss
