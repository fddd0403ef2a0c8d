"""Meshes, sharded values, code generation, and the two backends."""
