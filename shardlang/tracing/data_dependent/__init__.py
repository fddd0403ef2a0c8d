"""Traces code that depends on a tensor's values, such as `item()`, `x[mask]` and `nonzero`."""
