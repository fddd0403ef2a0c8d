"""Measures the memory that tensors hold."""

import weakref
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardlang.communication.flat_storage import allocation_of


class LiveMemory(TorchDispatchMode):
    """Follows the bytes of the tensors that ops have touched. It works on fake tensors too."""

    def __init__(self):
        super().__init__()
        self.sizes, self.bytes, self.peak = {}, 0, 0
        resize = torch.UntypedStorage.resize_

        def resize_and_note(storage, size):
            resize(storage, size)
            self.note(storage)
            return storage

        # FSDP2 frees a weight by resizing its storage.
        self.resizing = mock.patch.object(torch.UntypedStorage, "resize_", resize_and_note)

    def __enter__(self):
        self.resizing.start()
        return super().__enter__()

    def __exit__(self, *exception):
        self.resizing.stop()
        return super().__exit__(*exception)

    def note(self, storage):
        key, size = weakref.ref(storage, self.forget), storage.nbytes()
        self.bytes += size - self.sizes.get(key, 0)
        self.sizes[key] = size

    def forget(self, key):
        self.bytes -= self.sizes.pop(key)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on local tensors
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.prim.device.default:
            for value in tree_leaves((args, kwargs, result)):
                if type(value) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and not value.is_meta:
                    self.note(allocation_of(value))
            self.peak = max(self.peak, self.bytes)
        return result


def peak_memory(step):
    """The most bytes held at once by tensors that `step` touches, weights and gradients included.

    It works on any device. Scratch space inside a kernel or a communication library is not counted.
    """
    with LiveMemory() as live:
        step()  # finds the tensors that outlive a step
        live.peak = 0
        step()
    return live.peak
