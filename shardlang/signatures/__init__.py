"""A `shard_fn`'s signature: reading its types, and enforcing them on a call's arguments and results."""
