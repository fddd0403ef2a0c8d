"""Meshes, sharded values, random streams, and running a generated program."""
