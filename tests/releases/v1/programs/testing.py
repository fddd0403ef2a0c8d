import torch
import torch.nn.functional as F

import shardlang as sl


@sl.shard_fn
def mlp(x: "<dp: V>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<dp: V, tp: I>":
    return F.linear(F.gelu(F.linear(x, w1)), w2)


x, w1, w2 = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 4), (7, 4), (4, 7)])
sl.testing.check(mlp, x, w1, w2, mesh=sl.Mesh.simulated({"dp": 2, "tp": 3}))

from hypothesis import given, settings
from hypothesis import strategies as st


@sl.shard_fn
def attend(q, k):
    return (q @ k.T).softmax(-1)


@settings(max_examples=10, deadline=None)
@given(st.data(), sl.testing.meshes())
def test_attend_in_any_layout(data, mesh):
    q, k = data.draw(sl.testing.sharded(mesh, (5, 4))), data.draw(sl.testing.sharded(mesh, (3, 4)))
    sl.testing.check(attend, q, k)


test_attend_in_any_layout()
