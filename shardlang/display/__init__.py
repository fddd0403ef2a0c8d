"""Renders plans, meshes and sharded values as text and HTML."""
