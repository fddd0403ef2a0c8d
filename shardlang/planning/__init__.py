"""Analyses of a graph: reshard paths, aliasing, peak memory, and the order of its collectives."""
