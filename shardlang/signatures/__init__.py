"""A `shard_fn`'s signature: reading its types, and holding a call's arguments and results to them."""
