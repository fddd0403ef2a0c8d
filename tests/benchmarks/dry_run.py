"""Runs a step of any size on a small machine, and counts the bytes that it copies around its collectives."""

import sys

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_SMALL = 2**16


class WithoutKernels(TorchDispatchMode):
    """Ops on large tensors allocate their results and compute nothing. Memory that is never written costs none.

    Unlike fake tensors, these have addresses, so code that looks at where a tensor lies runs as it really does.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back as ops on local tensors
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if op.namespace == "c10d":
            return op(*tree_map_only(torch.Tensor, lambda x: x.new_empty(0), args), **kwargs)
        if op.namespace == "fsdp":
            # Its own kernels call other ops, which no mode sees.
            return (args[1].narrow(0, args[3] * args[4], args[3]), args[1]) if op._schema.returns else None
        on_meta = any(x.is_meta for x in tensors) or str(kwargs.get("device")) == "meta"
        is_cheap = op.is_view or "empty" in op.__name__ or op.overloadpacket in _METADATA
        if types or on_meta or is_cheap or op.namespace != "aten" or op is torch.ops.aten._local_scalar_dense.default:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            if all(x.numel() <= _SMALL for x in tensors):
                return op(*args, **kwargs)
            return kwargs.get("out", args[0]) if op._schema.returns else None
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda x: _blank(x, "meta"), (args, kwargs))
        shapes = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if all(x.numel() <= _SMALL for x in (*tensors, *tree_leaves(shapes)) if isinstance(x, torch.Tensor)):
            return op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: _blank(x, "cpu"), shapes)


_METADATA = (torch.ops.aten.set_, torch.ops.aten._unsafe_view, torch.ops.aten._has_compatible_shallow_copy_type)


def _blank(like, device):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


_WRITTEN = {
    **dict.fromkeys(["cat", "clone", "_to_copy", "index_select", "split_with_sizes_copy"], lambda args, out: out),
    **dict.fromkeys(["copy_", "_foreach_copy_", "all_gather_copy_in"], lambda args, out: args[0]),
    "chunk_cat": lambda args, out: out,
}
"""For each op that copies: the tensors that it writes, or others of their size."""
_COMMUNICATING = ("shardlang.communication", "torch.distributed.fsdp")


class CopiedBytes(TorchDispatchMode):
    """Adds up the bytes that shardlang's and FSDP2's communication code write in copies."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if (written := _WRITTEN.get(op.overloadpacket.__name__)) and _caller().startswith(_COMMUNICATING):
            self.bytes += sum(x.nbytes for x in tree_leaves(written(args, (kwargs or {}).get("out", result))))
        return result


def _caller():
    """The module whose code has called the op."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(
        ("torch._", "torch.utils", "torch.distributed.tensor", "tests.memory")
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")
