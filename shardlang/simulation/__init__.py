"""Predicts the time and the memory of a step on a cluster."""
