"""Collectives: their buffers, their autograd functions, process groups, and the two backends that run them."""
