"""The ops whose CUDA kernels accept more or less than the CPU's."""

import functools

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def on_host(op, *args, **kwargs):
    """Runs the CPU's kernel, and returns its result on the GPU of the first argument."""
    alias = torch.ops.stand_in.host_alias
    host_args, host_kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, alias, (args, kwargs))
    return op(*host_args, **host_kwargs).to(args[0].device)


def softmax(op, x, dim, half_to_float):
    """CUDA's kernel widens float16 itself, which autocast relies on."""
    return on_host(op, x.float() if half_to_float else x, dim, False)


def softmax_backward(op, gradient, output, dim, input_dtype):
    return on_host(op, gradient, output, dim, output.dtype).to(input_dtype)


def scaled_mm(a, b, *args, **kwargs):
    if a.stride(1) != 1 or b.stride(0) != 1:
        raise RuntimeError("Only multiplication of row-major and column-major matrices is supported by cuBLASLt")
    return on_host(aten._scaled_mm.default, a, b, *args, **kwargs)


def histc(x, *args):
    """CUDA's kernel also counts integers, in their own dtype."""
    return on_host(aten.histc.default, x if x.is_floating_point() else x.double(), *args).to(x.dtype)


def set_storage(tensor, storage):
    """`torch.save` copies a storage through this."""
    return tensor.set_(storage, 0, (storage.nbytes() // tensor.itemsize,))


def install():
    for name in ("_softmax", "_log_softmax"):
        forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward_data").default
        _library.impl(forward, functools.partial(softmax, forward), "CUDA")
        _library.impl(backward, functools.partial(softmax_backward, backward), "CUDA")
    _library.impl("histc", histc, "CUDA")
    _library.impl("_scaled_mm", scaled_mm, "CUDA")
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in getattr(aten, name).overloads() if hasattr(aten, name) else ():
            _library.impl(getattr(getattr(aten, name), overload), lambda *args: False, "CUDA")
    _library.impl("set_.source_Storage", set_storage, "CUDA")
    _library.impl("record_stream", lambda tensor, stream: None, "CUDA")
