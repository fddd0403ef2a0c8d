"""Chooses a mesh and a layout for a model on a cluster."""
