"""Calls of functions that read values: each read runs once, and its answer picks the trace."""
