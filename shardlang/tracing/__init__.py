"""Runs the user's function on stand-ins for tensors, and builds the typed graph."""
