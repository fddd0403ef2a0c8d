"""`shard_fn`, its cache, `Plan`, and the functions that users call."""
