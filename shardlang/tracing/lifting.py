"""Turns the tensors that enter a trace into tracers."""

from __future__ import annotations

from typing import Any

import torch

from shardlang import compat
from shardlang.errors import refuse
from shardlang.graph.nodes import Op, Value
from shardlang.language.layout import Layout, Shape
from shardlang.tracing.builder import Trace
from shardlang.tracing.tracer import Tracer, escaped


def new_input(
    trace: Trace, tensor: torch.Tensor, shape: Shape, layout: Layout, owner: str, movable: bool = False
) -> Tracer:
    """Adds an input to the graph, with the dtype, device and `requires_grad` of the local `tensor`."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise refuse(f"{owner} is a sparse, nested or quantised tensor, which cannot be sharded.")
    # A call moves its plain arguments to the mesh's GPU. A scalar that no collective will carry can stay on the CPU.
    stays = not shape and not tensor.requires_grad and tensor.is_cpu and not layout.axes("V")
    moves = movable and trace.device.type != "cpu" and not stays
    device = trace.device if tensor.is_meta or moves else tensor.device
    trace.has_memory &= not tensor.is_meta
    value = Value(shape, tensor.dtype, device, layout, tensor.requires_grad and trace.grad_enabled)
    trace.inputs.append(value)
    trace.origins[value] = trace.source
    trace.frozen_gradients |= tensor.requires_grad and not trace.grad_enabled
    tracer = Tracer.of(trace, value, owner=owner)
    tracer.marked, tracer.memory.copies = tensor.requires_grad, []
    return tracer


def lift(trace: Trace, tensor: Any) -> Tracer:
    """The tracer for a tensor. A real tensor or `Sharded` becomes an extra graph input, held by reference."""
    if isinstance(tensor, Tracer):
        if tensor.builder is not trace:
            raise escaped()
        return tensor
    if id(tensor) not in trace.closed_over:
        if compat.is_batched(tensor):
            raise refuse("This cannot take one example of torch.vmap.", "Return it from the function under vmap first.")
        local, shape, layout = trace.describe(tensor)
        tracer = new_input(trace, local, shape, layout, "a tensor from outside the function")
        trace.closed_over[id(tensor)] = (tensor, tracer)
    return trace.closed_over[id(tensor)][1]


def literal(trace: Trace, tensor: torch.Tensor) -> Tracer:
    """A tensor that the function builds from Python data, as `torch.tensor([1, 2])` does."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise refuse("Sparse and quantised tensors cannot be traced.")
    value = Value(tuple(tensor.shape), tensor.dtype, tensor.device, Layout.whole(trace.mesh, tensor.ndim), False)
    with compat.plain_eager():
        shared = not tensor.untyped_storage().resizable()
        if shared:
            trace.arrays.append((tensor, tensor.clone(), trace.source))
    place: dict[str, Any] = {"source": trace.source, "region": trace.region}
    target = _array_now if shared else torch.clone
    trace.add(Op(inputs=(), outputs=(value,), name="tensor", target=target, args=(tensor,), reaches=((),), **place))
    trace.constants.note_literal(value, tensor)
    if shared:
        return Tracer.of(trace, value, tensor.stride(), owner="a tensor that shares its memory with a NumPy array")
    return Tracer.of(trace, value)


def _array_now(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a NumPy array's current contents. Passes treat this call as opaque, so they never hoist it."""
    return tensor.clone()


def check_arrays(trace: Trace) -> None:
    """Refuses a function that changes a NumPy array after making a tensor of it.

    The array is held by reference, so the generated code would see only its final contents.
    """
    for tensor, before, source in trace.arrays:
        if not torch.allclose(tensor, before, 0, 0, equal_nan=True):
            raise refuse("This NumPy array is changed after it became a tensor.", "Pass a copy() of it.", source)
