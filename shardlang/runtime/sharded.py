"""`Sharded`: a value on a mesh, of which this process holds some local tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from shardlang.communication.chunking import chunk_of
from shardlang.display.tensors import tensor_html, tensor_text
from shardlang.display.tiling import Tiling
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.language.types import Type
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.relayout import relayout
from shardlang.runtime.spec import Spec


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *other: Sharded._arithmetic(name, self, *other)


class Sharded:
    """A tensor on a mesh, from `sl.shard`, `sl.from_local` or a `shard_fn`. Compute on it with a `shard_fn`."""

    __slots__ = ("__weakref__", "mesh", "shards", "spec")

    # Both need the tracer, which sits above this layer and fills them in.
    _arithmetic: ClassVar[Callable[..., Any]]
    _traced: ClassVar[Callable[[Sharded], Any]]

    def __init__(self, mesh: Mesh, spec: Spec, shards: Sequence[torch.Tensor]) -> None:
        self.mesh, self.spec = mesh, spec
        self.shards: list[torch.Tensor] = list(shards)
        """This process's local tensors, in rank order."""

    @property
    def type(self) -> Type:
        """The placement on each axis of the mesh."""
        return self.spec.layout.type

    @property
    def shape(self) -> torch.Size:
        """The global shape; along a `V` axis, the piece's."""
        if len(set(self.spec.shapes)) > 1:
            raise refuse(f"The pieces of this {self.type} value differ in shape.", "Look at each of its .shards.")
        return torch.Size(self.spec.shapes[0])

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.spec.layout.splits)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the shards."""
        return self.spec.dtype

    @property
    def device(self) -> torch.device:
        """The device of the shards."""
        return self.shards[0].device

    @property
    def local(self) -> torch.Tensor:
        """This process's only local tensor, on a distributed mesh."""
        if len(self.shards) > 1:
            raise refuse("A simulated mesh has every rank in this process, so no one shard is local.", "Use .shards.")
        return self.shards[0]

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this value."""
        return self.shards[0].requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Sharded:
        """Sets `requires_grad`, and returns this value."""
        if requires_grad and not self.requires_grad:
            # Ranks may share one tensor, and each needs a gradient of its own.
            first = {id(shard): index for index, shard in reversed(list(enumerate(self.shards)))}
            self.shards = [s if first[id(s)] == i else s.detach().clone() for i, s in enumerate(self.shards)]
        for shard in self.shards:
            shard.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Sharded | None:
        """The gradient so far, with the dual type: `R` and `P` trade places."""
        gradients = [shard.grad for shard in self.shards]
        if all(gradient is None for gradient in gradients):
            return None
        return self.cotangent([torch.zeros_like(s) if g is None else g for s, g in zip(self.shards, gradients)])

    @grad.setter
    def grad(self, gradient: Sharded | torch.Tensor | None) -> None:
        seeds = [None] * len(self.shards) if gradient is None else [s.detach().clone() for s in self.seeds(gradient)]
        for shard, seed in zip(self.shards, seeds):
            shard.grad = seed

    def cotangent(self, shards: Sequence[torch.Tensor]) -> Sharded:
        """The gradients of this value's shards as one value."""
        return Sharded(self.mesh, self.spec.with_layout(self.spec.layout.dual), shards)

    def in_layout(self, layout: Layout) -> Sharded:
        """The same value in a layout that is `V` on the same axes."""
        return Sharded(self.mesh, self.spec.with_layout(layout), relayout(self.spec, self.shards, layout))

    def full(self) -> torch.Tensor:
        """The whole value as a plain tensor. It is differentiable, and every rank must call it."""
        layout = self.spec.layout
        if varying := layout.axes("V"):
            raise refuse(
                f"This value is {layout.type_on(varying)}, so there is no whole to return.",
                f'Look at its .shards, or combine them with sl.all_gather or sl.all_reduce over "{varying[0]}".',
            )
        return self.spec.backend.fan_in(relayout(self.spec, self.shards, Layout.whole(layout.mesh, self.ndim)))

    def seeds(self, gradient: Sharded | torch.Tensor | None) -> list[torch.Tensor]:
        """Each shard's cotangent, given the whole value's."""
        if isinstance(gradient, DTensor):
            raise refuse("The gradient of a Sharded cannot be a DTensor.", "Convert it with sl.from_dtensor.")
        dual, backend = self.spec.layout.dual, self.spec.backend
        if gradient is None:
            if any(torch.Size(shape).numel() != 1 for shape in self.spec.shapes):
                raise refuse(f"backward() needs a gradient, because this value is no scalar: {self.spec}.")
            gradient = torch.ones(self.spec.shapes[0], dtype=self.dtype, device=self.device)
        shapes = gradient.spec.shapes if isinstance(gradient, Sharded) else (gradient.shape,) * len(self.shards)
        if shapes != self.spec.shapes:
            raise refuse(f"A gradient of shape {list(shapes[0])} does not fit the value {self.spec}.")
        if not isinstance(gradient, Sharded):
            return [chunk_of(gradient.to(self.device), dual, coords) for coords in backend.coords]
        if gradient.mesh != self.mesh or gradient.spec.layout.axes("V") != dual.axes("V"):
            raise refuse(f"The gradient must be {dual} on {self.mesh}, but is {gradient.type} on {gradient.mesh}.")
        return gradient.detach().in_layout(dual).shards

    def backward(self, gradient: Sharded | torch.Tensor | None = None, retain_graph: bool | None = None) -> None:
        """Accumulates gradients, as on a tensor. Along a `V` axis it differentiates the sum of the pieces."""
        torch.autograd.backward(self.shards, self.seeds(gradient), retain_graph)

    def item(self) -> Any:
        """The value of a scalar, or this process's piece along `V`. It never communicates."""
        layout = self.spec.layout
        if apart := layout.mesh.real(layout.axes("SP")):
            advice = "Call .full().item() on every rank, or return the value as I."
            raise refuse(f"item() never communicates, and this value is {layout.type_on(apart)}.", advice)
        if len(self.shards) > 1 and (varying := layout.mesh.real(layout.axes("V"))):
            advice = "Look at each of its .shards, or combine them with sl.all_reduce."
            raise refuse(f"This value is {layout.type_on(varying)}, so each rank has an item of its own.", advice)
        return self.shards[0].item()

    def detach(self) -> Sharded:
        """The same value without a gradient."""
        return Sharded(self.mesh, self.spec, [shard.detach() for shard in self.shards])

    __add__, __radd__, __sub__, __rsub__ = map(_operator, ("__add__", "__radd__", "__sub__", "__rsub__"))
    __mul__, __rmul__, __neg__ = map(_operator, ("__mul__", "__rmul__", "__neg__"))
    __truediv__, __rtruediv__ = map(_operator, ("__truediv__", "__rtruediv__"))
    __matmul__, __rmatmul__, __getitem__ = map(_operator, ("__matmul__", "__rmatmul__", "__getitem__"))
    __pow__ = _operator("__pow__")
    __iter__ = None
    __array_ufunc__ = None

    def __float__(self) -> float:
        return float(self.detach().item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in self.__slots__ and hasattr(torch.Tensor, name):
            if (tracer := Sharded._traced(self)) is not None:
                return getattr(tracer, name)
            raise AttributeError(f"A Sharded has no {name!r}. Compute on it inside a shard_fn, or take .full().")
        raise AttributeError(f"'Sharded' object has no attribute {name!r}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        reflected = {"add": "__radd__", "sub": "__rsub__", "mul": "__rmul__", "div": "__rtruediv__"}
        if name in reflected and len(args) == 2 and not kwargs and isinstance(args[1], Sharded):
            return Sharded._arithmetic(reflected[name], args[1], args[0])
        advice = "Call it inside a shard_fn, with a mesh in force or the value as an argument, or take .full()."
        raise refuse(f"{name} cannot take a Sharded here.", advice)

    def __deepcopy__(self, memo: Any) -> Sharded:
        return Sharded(self.mesh, self.spec, copy.deepcopy(self.shards, memo))

    def __copy__(self) -> Sharded:
        return Sharded(self.mesh, self.spec, self.shards)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.spec.backend.kind == "distributed":
            advice = "Give torch.distributed.checkpoint sl.to_dtensor(tree), or save .full()."
            raise refuse("A Sharded on a distributed mesh cannot be pickled, since it is one rank's part.", advice)
        return super().__reduce_ex__(protocol)

    def diagram(self) -> str:
        """Which ranks hold which indices, as text. A notebook draws the same. Neither communicates."""
        return tensor_text(self._tiling())

    def _repr_html_(self) -> str:
        return tensor_html(self._tiling())

    def _tiling(self) -> Tiling:
        ranks = self.spec.backend.ranks
        return Tiling(self.spec.layout, self.dtype, dict(zip(ranks, self.spec.shapes)), dict(zip(ranks, self.shards)))

    def __repr__(self) -> str:
        layout = self.spec.layout
        known = not layout.mesh.real(layout.axes("SPV")) and self.shards[0].numel() == 1 and not self.shards[0].is_meta
        return f"Sharded({f'{self.item()}, ' if known else ''}{self.spec}{', requires_grad=True' * self.requires_grad})"
