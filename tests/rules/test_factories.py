"""Ops that make a tensor."""

import pytest
import torch

import shardlang as sl

EMPTY = {
    "empty_like": torch.empty_like,
    "new_empty": lambda x: x.new_empty(x.shape),
    "empty": lambda x: torch.empty(x.shape, memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", EMPTY)
def test_replicas_agree_on_what_was_never_written(name):
    @sl.shard_fn
    def partly_written(x):
        out = EMPTY[name](x)
        out[0] = x[0]
        return out

    x = sl.shard(torch.ones(2, 3, 4, 5), "<dp: I>", sl.Mesh.simulated({"dp": 2}))
    # In this mode PyTorch fills uninitialised memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        shards = partly_written(x).shards
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(shard[0].eq(1).all() and shard[1].eq(0).all() for shard in shards)
