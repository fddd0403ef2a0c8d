"""Measures the memory that tensors hold."""

import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _LiveStorages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on local tensors
        result = op(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs, result)):
            if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
                self.storages.add(value.untyped_storage())
        # Sizes are read afresh, since FSDP2 frees a weight by resizing its storage.
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def peak_memory(step):
    """The most bytes held at once by tensors that `step` touches, weights and gradients included.

    It works on any device. Scratch space inside a kernel or a communication library is not counted.
    """
    with _LiveStorages() as live:
        step()  # finds the tensors that outlive a step
        live.peak = 0
        step()
    return live.peak
