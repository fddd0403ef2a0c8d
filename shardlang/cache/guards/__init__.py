"""Guards: which Python state a trace has read, and the checks in each call that it is unchanged."""
