"""Runs the user's function on tracers, which are tensors without data, and builds the typed graph."""
