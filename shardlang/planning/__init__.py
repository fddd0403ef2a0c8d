"""Reshard paths, passes over the graph, and the collectives that a graph will run."""
