"""Reading a value's numbers, its `data`, and its memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang.api.values import as_sharded
from shardlang.eager.pieces import as_weight
from shardlang.eager.views import View
from shardlang.errors import ShardTypeError, refuse
from shardlang.language.chunks import local_sizes
from shardlang.language.layout import Layout, Shape
from shardlang.runtime.sharded import Sharded, wrap

Function = Callable[..., Any]


def _check_one_piece(x: Sharded) -> None:
    layout = x.spec.layout
    if len(x.spec.shapes) > 1 and (varying := layout.mesh.real(layout.axes("V"))):
        advice = "Look at each of its .shards, or combine them with sl.all_reduce."
        raise refuse(f"This value is {layout.type_on(varying)}, so each rank has an item of its own.", advice)


def read_scalar(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`item()`, `bool()`, `int()` and their kin, which never communicate."""
    (x,) = args
    if function.__name__ == "__bool__" and "truth" in vars(x):
        return vars(x)["truth"]
    layout = x.spec.layout
    if not x.spec.is_whole:
        if apart := layout.mesh.real(layout.axes("SPA")):
            advice = "Call .full().item() on every rank, or return the value as I."
            raise refuse(f"item() never communicates, and this value is {layout.type_on(apart)}.", advice)
        _check_one_piece(x)
    if (shards := x.present_shards()) is None:
        advice = "Call .full().item() on every rank, or clone() the view when you take it."
        raise refuse("item() never communicates, and this is a view of a split value that has changed since.", advice)
    return function(shards[0])


def read_all(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`tolist()` and `numpy()`: the whole value, or along `V` this process's piece."""
    x, *rest = args
    _check_one_piece(x)
    layout = Layout.whole(x.spec.layout.mesh, x.ndim).with_kind(x.spec.layout.axes("V"), "V")
    if x.spec.layout.mesh.real(x.spec.layout.axes("SPA")):
        whole = x.detach().to(x.mesh.device).in_layout(layout).shards[0].to(x.device)
    else:
        whole = x.shards[0].detach().clone()
    data = function(whole.requires_grad_(x.requires_grad), *rest, **kwargs)
    if hasattr(data, "setflags") and not kwargs.get("force"):
        # On one device the array would share the tensor's memory. Here a write to it would be lost.
        data.setflags(write=False)
    return data


class _NoPointer(ShardTypeError, NotImplementedError):
    """Code that compares pointers to find tied weights, as PEFT's merge does, expects `NotImplementedError`."""


def memory(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`data_ptr()`, the storage and their kin, which exist only where one local tensor is all of the value."""
    x, *rest = args
    layout = x.spec.layout
    if len(x.spec.shapes) > 1 or layout.mesh.real(layout.axes("SPA")):
        advice = "Use .local or .shards for this process's part, or .full() for a whole copy. To save a model, use "
        advice += "sl.save_checkpoint or shardlang.hf.save_pretrained."
        what = f"{function.__name__}() needs one block of memory, and this value is {layout} on {x.mesh}."
        error = refuse(what, advice)
        raise _NoPointer(*error.args) if function.__name__ == "data_ptr" else error
    return function(x.local, *rest, **kwargs)


def alias(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sharded:
    """`detach()` or `data`: the same memory without the gradient."""
    x = args[0] if args else kwargs["input"]
    if len(x.spec.shapes) > 1 and not x.requires_grad:
        # Ranks that were given one tensor must part now, or each alias would part them in its own way.
        x.unshare()
    other = wrap(x.mesh, x.spec, [function(shard) for shard in x.shards], x.own_strides)
    if x.view_of is None:
        other.write_count = x.write_count
    else:
        View(x, torch.Tensor.detach, (x,), {}, 0, bool, grad_enabled=False).attach(other)
    return other


def detach_in_place(x: Sharded) -> Sharded:
    if x.view_of is not None:
        raise RuntimeError("Can't detach views in-place. Use detach() instead.")
    x.set_shards([shard.requires_grad_(False) if shard.is_leaf else shard.detach() for shard in x.shards])
    x.link()
    return x


def check_plain_data(x: torch.Tensor, data: torch.Tensor) -> None:
    """A plain tensor would take the wrapper's null pointer for its memory, and its next op would crash."""
    if isinstance(data, Sharded) and not isinstance(x, Sharded):
        raise refuse("The .data of a plain tensor cannot be set to a Sharded.", "Use copy_(), or assign its .full().")


def _can_hold(layout: Layout, shape: Shape) -> bool:
    fits = len(shape) == len(layout.splits) and "V" not in layout.kinds
    return fits and all(local_sizes(n, splits) is not None for n, splits in zip(shape, layout.splits))


def set_data(x: Sharded, data: torch.Tensor) -> None:
    """`x.data = data`. The value keeps its type, unless that cannot hold the new shape or the data is split itself."""
    new: Any = as_sharded((data if "V" in x.spec.layout.kinds else as_weight(data)).detach(), x.mesh)
    if new.mesh != x.mesh:
        raise refuse(f"The data is on {new.mesh}, and the value on {x.mesh}.", "Move it with sl.reshard(..., mesh=).")
    if new.spec.shapes == x.spec.shapes and new.spec.layout != x.spec.layout:
        new = torch.empty_like(x.detach(), dtype=new.dtype, device=new.device).copy_(new)
    elif new.spec.is_whole and _can_hold(x.spec.layout, new.spec.shapes[0]):
        new = new.in_layout(x.spec.layout)
    new.unshare()
    shards, resized = list(x.shards), new.spec.shapes != x.spec.shapes
    for rank, (shard, contents) in enumerate(zip(shards, new.shards)):
        # Autograd's accumulator for a leaf is made for one shape.
        if resized or shard.is_meta != contents.is_meta or any(shard is earlier for earlier in shards[:rank]):
            shards[rank] = contents.detach().requires_grad_(shard.requires_grad)
        else:
            shard.data = contents
    # The counter goes on from the larger count, so that views of either side see a change.
    new.write_count[0] = max(new.writes, x.writes) + 1
    x.view_of, x.write_count = None, new.write_count
    x.become(wrap(x.mesh, new.spec, shards, new.own_strides, join=False))
    if x.gradient_hooks is not None and x.is_leaf:
        x.gradient_hooks.attach(x)


def set_source(x: Sharded, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`x.set_(y)` without a gradient, which `torch.nn.utils.parametrize` uses, is `x.data = y`."""
    simple = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
    if not simple or (torch.is_grad_enabled() and (x.requires_grad or args[0].requires_grad)):
        return torch.Tensor.set_(x, *args, **kwargs)
    x.data = args[0]
    return x
