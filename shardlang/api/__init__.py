"""The functions that users call, `shard_fn` among them."""
