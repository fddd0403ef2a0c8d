"""`check`, which compares a `shard_fn` with one device, and Hypothesis strategies for its inputs."""

from shardlang.testing.checking import check
from shardlang.testing.strategies import meshes, sharded, types

__all__ = ["check", "meshes", "sharded", "types"]
