"""Tensor ops on `Sharded` values outside a `shard_fn`. `dispatch.py` chooses how each function runs."""
