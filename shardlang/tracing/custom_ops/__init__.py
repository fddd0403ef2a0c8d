"""Traces the user's own kernels, which are `autograd.Function`s and `torch.library` ops."""
