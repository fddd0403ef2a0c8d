"""`Sharded`: a tensor on a mesh, of which this process holds some local tensors.

This file has its state and its autograd properties. Its ops go to `shardlang/eager/`, which needs the tracer.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from shardlang import compat
from shardlang.communication.chunking import chunk_of
from shardlang.display.tensors import tensor_html, tensor_text
from shardlang.display.tiling import Tiling
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.language.types import Type
from shardlang.runtime.boxes import Checkpointable
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.relayout import relayout
from shardlang.runtime.spec import Spec
from shardlang.runtime.unreduced import Unreduced
from shardlang.runtime.wrapper_autograd import Shards, joined, link_shards, link_wrapper

_Tensor: Any = torch.Tensor


class _CallableType(Type):
    """The `type` of a value, which can also be called as `Tensor.type` is."""

    def __init__(self, value: Sharded) -> None:
        super().__init__(value.spec.layout.type)
        self._value = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Tensor.type(self._value, *args, **kwargs)

    def __reduce__(self) -> Any:
        return Type, (self.entries,)


class _ComputedShards:
    """Serves `x.shards` while the instance has no such attribute, because they must be brought up to date first."""

    def __get__(self, value: Any, owner: Any = None) -> Any:
        return self if value is None else value.compute_shards(value)


class Sharded(Checkpointable, torch.Tensor):
    """A tensor on a mesh, from `sl.shard`, `sl.from_local`, `sl.parallelize` or a `shard_fn`.

    It has the global shape, and any op on it means what it means on one device. An op may communicate, so every rank
    must make it. `item()` and `repr` never communicate.
    """

    mesh: Mesh = None  # type: ignore[assignment]
    """The mesh that it is on."""
    spec: Spec
    shards: Shards = _ComputedShards()  # type: ignore[assignment]
    """This process's local tensors, in rank order."""
    stored_shards: Shards
    compute_shards: Callable[[Sharded], Shards]
    """While `shards` is deferred: the last ones known, and the function that gives the present ones."""
    write_count: list[int]
    """One counter, shared with the value's views and aliases."""
    own_strides: tuple[int, ...] | None = None
    """The strides that it would have on one device, unless it would be contiguous."""
    view_of: Any = None
    """For a view, how it comes from its base."""
    gradient_hooks: Any = None
    gradient_sinks: Any = None
    """Where `no_sync` sends the terms of its gradient. See `pending_gradients.py`."""
    keeps_gradient = True
    """Whether `grad` may hold on to its result. Not where an optimiser frees the shards' gradients behind its back."""
    own_batch: Any = None
    """Set where the plain tensors that it meets are this process's pieces. See `eager/pieces.py`."""
    _gradient: Sharded | None = None
    function_node: Any = None
    """The node of the `autograd.Function` that returned it, if one did."""

    dispatch: ClassVar[Callable[..., Any]]
    """Runs a function on arguments among which is a `Sharded`. `eager/dispatch.py` sets it."""
    is_sparse = False

    @staticmethod
    def __new__(cls: Any, *arguments: Any, **options: Any) -> Sharded:
        """`Sharded(mesh, spec, shards, strides=None, join=True)`. Without arguments it is blank, for `pickle`."""
        if not arguments:
            return compat.make_wrapper(cls, (0,), device=torch.device("cpu"))
        return wrap(*arguments, **options)

    def link(self, join: bool = True) -> None:
        """Gives the wrapper the autograd history that its shards have now. `join=False` keeps those very tensors."""
        shards = self.shards
        if self.function_node is not None:
            self.function_node = None
        if len(shards) > 1 and join and not all(shard.is_leaf for shard in shards):
            self.set_shards(shards := joined(shards))
            self.gradient_hooks = None
        seeds = _seeds if self.own_batch is None else functools.partial(_summed_seeds, self.own_batch)
        link_wrapper(self, shards, functools.partial(seeds, self.mesh, self.spec))

    def set_own_batch(self, own_batch: Any) -> None:
        """Says along which axes the plain tensors that it meets are pieces. See `eager/pieces.py`."""
        if own_batch != self.own_batch:
            self.own_batch = own_batch
            if "shards" in vars(self) and self.requires_grad and compat.in_plain_eager():
                self.link(join=False)

    def set_shards(self, shards: Shards) -> None:
        """Replaces the local tensors with others of the same spec. If they are deferred, they stay so."""
        if "shards" in vars(self):
            self.shards = shards
        else:
            self.stored_shards = shards

    def defer(self, compute: Callable[[Sharded], Shards]) -> None:
        """Has each read of `shards` call `compute`, until they are assigned again."""
        self.stored_shards = vars(self).pop("shards", None) or self.stored_shards
        self.compute_shards = compute

    def expect_history(self) -> None:
        """Says that C++ autograd may be about to record a node on the wrapper, which the shards must then follow."""
        before, otherwise = compat.wrapper_grad_fn(self), None if "shards" in vars(self) else self.compute_shards
        self.defer(functools.partial(_follow_wrapper, before, otherwise))

    def become(self, other: Sharded) -> None:
        """Takes another value's shape, dtype, device and shards, as `unsqueeze_` or assigning to `data` does."""
        shards = other.shards
        compat.take_metadata(self, _wrapper(other.spec, shards[0].device, other.own_strides))
        self.mesh, self.spec, self.own_strides, self.shards = other.mesh, other.spec, other.own_strides, shards
        self.link(join=False)

    def unshare(self) -> None:
        """Gives each simulated rank memory of its own, where several were given one tensor, before it is written."""
        shards, seen = list(self.shards), set[int]()
        for index, shard in enumerate(shards):
            if any(shard is earlier for earlier in shards[:index]):
                shards[index] = _copy_of(shard).requires_grad_(shard.requires_grad)
            elif shard.data_ptr() in seen and shard.data_ptr():
                shard.data = _copy_of(shard)
            seen.add(shard.data_ptr())
        self.set_shards(shards)

    @property
    def writes(self) -> int:
        """How many in-place ops have changed it, through its views and its `data` too."""
        return self.write_count[0]

    @property
    def type(self) -> Any:  # type: ignore[override]
        """The placement on each axis of the mesh, as a `Type`. It can also be called, as `Tensor.type` is."""
        return _CallableType(self)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """The global shape; along a `V` axis, the piece's."""
        shapes = self.spec.shapes
        if len(shapes) > 1 and len(set(shapes)) > 1:
            raise refuse(f"The pieces of this {self.type} value differ in shape.", "Look at each of its .shards.")
        return torch.Size(shapes[0])

    @property
    def ndim(self) -> int:  # type: ignore[override]
        """The number of dimensions."""
        return len(self.spec.layout.splits)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """The dtype of the shards."""
        return self.spec.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """The device of the shards."""
        return (vars(self).get("shards") or self.stored_shards)[0].device

    @property
    def local(self) -> torch.Tensor:
        """This process's only local tensor, on a distributed mesh."""
        if len(self.shards) > 1:
            raise refuse("A simulated mesh has every rank in this process, so no one shard is local.", "Use .shards.")
        return self.shards[0]

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        """As on a tensor."""
        return self.shards[0].is_leaf

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """The autograd node of the first local shard, or of the `autograd.Function` that returned this value."""
        first = self.shards[0]
        return self.function_node or first.grad_fn

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this value."""
        return self.shards[0].requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Sharded:  # type: ignore[override]
        """Sets `requires_grad`, and returns this value."""
        if requires_grad == self.requires_grad:
            return self
        # Ranks may share one tensor, and each needs a gradient of its own.
        first = {id(shard): index for index, shard in reversed(list(enumerate(self.shards)))}
        self.set_shards([s if first[id(s)] == i else s.detach().clone() for i, s in enumerate(self.shards)])
        for shard in self.shards:
            shard.requires_grad_(requires_grad)
        self.link()
        return self

    @property  # type: ignore[override]
    def grad(self) -> Sharded | None:
        """The gradient so far, with the dual type: `R` and `P` trade places."""
        shards, known = self.shards, self._gradient
        gradients: list[Any] = [shards[0].grad] if len(shards) == 1 else [shard.grad for shard in shards]
        if known is not None:
            held = known.shards
            if held[0] is gradients[0] and (len(held) == 1 or all(map(operator.is_, gradients, held))):
                return known
        self._gradient = None
        if type(gradients[0]) is Unreduced:
            return gradients[0].pending.read(self)
        if all(gradient is None for gradient in gradients):
            return None
        for index, shard in enumerate(shards):
            if gradients[index] is None:
                shard.grad = gradients[index] = torch.zeros_like(shard)
        known = wrap(self.mesh, self.spec.dual.with_dtype_of(gradients[0]), gradients)
        self._gradient = known if self.keeps_gradient else None
        return known

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and type(self.shards[0].grad) is Unreduced and gradient is self.grad:
            return
        seeds: Sequence[Any] = [None] * len(self.shards)
        fits = isinstance(gradient, Sharded) and gradient.spec is self.spec.dual
        if isinstance(gradient, Sharded) and fits:
            gradient.unshare()
            seeds = gradient.shards
        elif gradient is not None:
            seeds = [seed.detach().clone() for seed in self.seeds(gradient)]
        for shard, seed in zip(self.shards, seeds):
            shard.grad = seed
        self._gradient = gradient if fits and self.keeps_gradient else None  # type: ignore[assignment]

    def cotangent(self, shards: Sequence[torch.Tensor]) -> Sharded:
        """The gradients of this value's shards as one value."""
        return wrap(self.mesh, self.spec.dual.with_dtype_of(shards[0]), shards)

    def in_layout(self, layout: Layout) -> Sharded:
        """The same value in a layout that is `V` on the same axes."""
        shards = relayout(self.spec, self.shards, layout, self.mesh.checks)
        return wrap(self.mesh, self.spec.with_layout(layout), shards)

    def full(self) -> torch.Tensor:
        """The whole value as a plain tensor. It is differentiable, and every rank must call it."""
        layout = self.spec.layout
        if varying := layout.axes("V"):
            raise refuse(
                f"This value is {layout.type_on(varying)}, so there is no whole to return.",
                f'Look at its .shards, or combine them with sl.all_gather or sl.all_reduce over "{varying[0]}".',
            )
        whole = Layout.whole(layout.mesh, self.ndim).with_kind(self.own_batch.axes if self.own_batch else (), "R")
        gathered = relayout(self.spec, self.shards, whole, self.mesh.checks)
        return self.spec.backend.fan_in(gathered, self.shards)

    def seeds(self, gradient: torch.Tensor | None) -> Shards:
        """Each shard's cotangent, given the whole value's. None stands for the 1 that a scalar starts from."""
        if gradient is None:
            if any(torch.Size(shape).numel() != 1 for shape in self.spec.shapes):
                raise refuse(f"backward() needs a gradient, because this value is no scalar: {self.spec}.")
            gradient = torch.ones(self.spec.shapes[0], dtype=self.dtype, device=self.device)
        return _seeds(self.mesh, self.spec, gradient)

    def backward(
        self,
        gradient: torch.Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Accumulates gradients, as on a tensor. Along a `V` axis it differentiates the sum of the pieces."""
        options = {"grad_tensors": gradient, "retain_graph": retain_graph, "create_graph": create_graph}
        Sharded.dispatch(torch.autograd.backward, (self,), {**options, "inputs": inputs})

    def item(self) -> Any:
        """The value of a scalar, or this process's piece along `V`. It never communicates."""
        return _Tensor.item(self)

    def detach(self) -> Sharded:
        """The same value without a gradient."""
        return _Tensor.detach(self)

    __hash__ = object.__hash__

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: Any) -> Sharded:
        copied = memo[id(self)] = wrap(self.mesh, self.spec, copy.deepcopy(self.shards, memo), self.own_strides)
        copied.write_count = copy.deepcopy(self.write_count, memo)
        vars(copied).update(copy.deepcopy(self._users_attributes(), memo))
        copied.set_own_batch(self.own_batch)
        return copied

    def __copy__(self) -> Sharded:
        return wrap(self.mesh, self.spec, self.shards, self.own_strides, join=False)

    def _users_attributes(self) -> dict[str, Any]:
        """What others have set on it, such as the mark of an `nn.Parameter`."""
        ours = {"keeps_gradient", "truth", *Sharded.__annotations__}
        return {name: value for name, value in vars(self).items() if name not in ours}

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.spec.backend.kind != "distributed":
            state = {"mesh": self.mesh, "shards": self.shards, "spec": self.spec}
            return Sharded, (), (self._users_attributes(), state)
        if self.spec.layout.mesh.real(self.spec.layout.axes("SPVA")):
            advice = "Give it to torch.distributed.checkpoint, or save .full()."
            raise refuse("A Sharded on a distributed mesh cannot be pickled, since it is one rank's part.", advice)
        # Process groups cannot be pickled, and a whole value needs none.
        return self.shards[0].__reduce_ex__(protocol)

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        attributes, (mesh, shards, spec) = state[0], operator.itemgetter("mesh", "shards", "spec")(state[1])
        # Equal meshes share one backend, and equal specs are one object.
        fresh = (
            Mesh.abstract(mesh.shape) if mesh.backend.kind == "abstract" else Mesh.simulated(mesh.shape, mesh.device)
        )
        mesh.backend = fresh.backend
        self.write_count = [0]
        self.become(wrap(mesh, Spec.of(mesh.backend, spec.layout, spec.shapes, spec.dtype, shards[0].device), shards))
        vars(self).update(attributes or {})

    def diagram(self) -> str:
        """Which ranks hold which indices, as text. A notebook draws the same. Neither communicates."""
        return tensor_text(self._tiling())

    def _repr_html_(self) -> str:
        return tensor_html(self._tiling())

    def present_shards(self) -> Shards | None:
        """The shards, unless bringing them up to date might communicate."""
        stale = self.view_of is not None and self.view_of.is_stale() and not self.view_of.is_local()
        return None if stale else self.shards

    def _tiling(self) -> Tiling:
        ranks = self.spec.backend.ranks
        shards = self.present_shards() or [shard.to("meta") for shard in self.stored_shards]
        return Tiling(self.spec.layout, self.dtype, dict(zip(ranks, self.spec.shapes)), dict(zip(ranks, shards)))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        layout, first = self.spec.layout, (vars(self).get("shards") or self.stored_shards)[0]
        known = not layout.mesh.real(layout.axes("SPVA")) and first.numel() == 1 and not first.is_meta
        number = f"{self.item()}, " if known and self.present_shards() else ""
        return f"Sharded({number}{self.spec}{', requires_grad=True' * first.requires_grad})"


def _copy_of(shard: torch.Tensor) -> torch.Tensor:
    """A copy that can take the shard's place, so it is an inference tensor only if the shard is one."""
    with torch.inference_mode(shard.is_inference()):
        return shard.detach().clone()


def _wrapper(spec: Spec, device: torch.device, strides: Sequence[int] | None) -> Sharded:
    return compat.make_wrapper(Sharded, spec.shapes[0], strides, dtype=spec.dtype, device=device)


def wrap(
    mesh: Mesh, spec: Spec, shards: Sequence[torch.Tensor], strides: tuple[int, ...] | None = None, join: bool = True
) -> Sharded:
    """`Sharded(mesh, spec, shards)`, without the cost of calling a class."""
    first = shards[0]
    value: Any = compat.make_wrapper(Sharded, spec.shapes[0], strides, dtype=spec.dtype, device=first.device)
    value.__dict__ = {"mesh": mesh, "spec": spec, "shards": list(shards), "write_count": [0], "own_strides": strides}
    if first.requires_grad or (len(shards) > 1 and any(shard.requires_grad for shard in shards)):
        if compat.in_plain_eager():
            value.link(join)
    elif not compat.forward_ad_is_on() and compat.in_function_forward():
        value.expect_history()
    return value


def _follow_wrapper(before: Any, otherwise: Callable[[Sharded], Shards] | None, value: Sharded) -> Shards:
    """The shards of a value that an `autograd.Function` may have returned since `expect_history`."""
    if (node := compat.wrapper_grad_fn(value)) is not before:
        cotangent = functools.partial(wrap, value.mesh, value.spec.dual)
        with compat.plain_eager():
            value.view_of, value.shards = None, link_shards(value, value.stored_shards, cotangent)
            value.link()
        value.function_node = node
        return value.shards
    if otherwise is not None:
        return otherwise(value)
    if not compat.in_function_forward():
        value.shards = value.stored_shards
    return value.stored_shards


def _summed_seeds(own_batch: Any, mesh: Mesh, spec: Spec, gradient: torch.Tensor) -> Shards:
    """A gradient that a user's `autograd.Function` has computed from this process's batch is one term of a sum."""
    axes = [axis for axis in own_batch.axes if spec.layout.kind(axis) != "V"]
    if isinstance(gradient, Sharded):
        layout, shards = gradient.spec.layout, gradient.shards
        axes = [axis for axis in axes if layout.kind(axis) == "V"]
    else:
        layout, shards = Layout.whole(spec.layout.mesh, gradient.ndim), [gradient]
    if axes and not isinstance(gradient, DTensor):
        terms = Spec.of(spec.backend, layout.with_kind(axes, "P"), [tuple(gradient.shape)], gradient.dtype, spec.device)
        gradient = wrap(mesh, terms, shards)
    return _seeds(mesh, spec, gradient)


def _seeds(mesh: Mesh, spec: Spec, gradient: torch.Tensor) -> Shards:
    if isinstance(gradient, DTensor):
        raise refuse("The gradient of a Sharded cannot be a DTensor.", "Convert it with sl.from_dtensor.")
    dual, backend = spec.layout.dual, spec.backend
    shapes = gradient.spec.shapes if isinstance(gradient, Sharded) else (gradient.shape,) * len(spec.shapes)
    if shapes != spec.shapes:
        raise refuse(f"A gradient of shape {list(shapes[0])} does not fit the value {spec}.")
    if not isinstance(gradient, Sharded):
        return [chunk_of(gradient.to(spec.device), dual, coords) for coords in backend.coords]
    if gradient.mesh != mesh or gradient.spec.layout.axes("V") != dual.axes("V"):
        raise refuse(f"The gradient must be {dual} on {mesh}, but is {gradient.type} on {gradient.mesh}.")
    return list(relayout(gradient.spec, [shard.detach() for shard in gradient.shards], dual, mesh.checks))
