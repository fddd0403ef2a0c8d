"""Infers the shapes and layouts of an op's results."""
