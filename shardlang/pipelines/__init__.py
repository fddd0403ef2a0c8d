"""Runs the microbatches of a step through the stages of a pipeline."""
