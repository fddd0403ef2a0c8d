"""Optimisers that give the results of PyTorch's, and send less on a mesh."""

from shardlang.optim.muon import Muon

__all__ = ["Muon"]
