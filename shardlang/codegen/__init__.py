"""Turns a graph into one rank's Python source, and hands that to `torch.compile` when asked."""
