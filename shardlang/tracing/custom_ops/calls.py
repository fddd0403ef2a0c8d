"""A call of an `autograd.Function` or of a custom op, as the graph holds it and each rank runs it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.errors import refuse
from shardlang.graph import probing
from shardlang.graph.eager_ops import autocasting
from shardlang.tracing.builder import active
from shardlang.tracing.constants import tensors_in, with_leaves
from shardlang.tracing.strides import DimOrder


@attrs.frozen
class Output:
    """A tensor that a function was seen to return."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    differentiable: bool
    view_of: int | None
    """The tensor argument whose memory it shares."""


@attrs.frozen(eq=False)
class CustomOpCall:
    """One call of a user's function, in the form that `apply` takes."""

    function: Any
    name: str
    autocast: Mapping[str, torch.dtype]
    returned: Any = None
    """What it returns, with an `Output` for each tensor."""
    random: bool = False
    dirty: Mapping[int, int] = attrs.field(factory=dict)
    """For each argument that it writes into, the result that is that argument."""
    shapes: Sequence[tuple[int, ...]] | None = None
    """The shapes of its results, where it was able to choose them from the example tensors' values."""
    on_shards: bool = False
    """Whether ranks may run it on different data, or skip it. A gradient of None is then zeros, alike on all."""
    elementwise: bool = False
    """Whether it has no rule, but is known to work element by element."""
    dim_orders: Sequence[DimOrder] = ()
    """For each tensor argument, the order of its dimensions in memory on one device. A kernel may count on that."""

    _ran: list[bool] = attrs.field(factory=list, init=False)

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if active.trace is not None and any(tensor.is_meta for tensor in tensors_in(args, kwargs)):
            return _described(self, [*args, *kwargs.values()])
        returned = self._run(args, kwargs) if self._ran or self.random else self._first_run(args, kwargs)
        if self.shapes is not None and (shapes := [tuple(t.shape) for t in tensors_in(returned)]) != self.shapes:
            what = f"{self.name} returns shapes {shapes}, but returned {self.shapes} when it was traced."
            raise refuse(what, "The shapes of its results must not depend on values. Pad them to a fixed size.")
        return returned

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not all(map(DimOrder.holds_for, self.dim_orders, tensors_in(args, kwargs))):
            args, kwargs = _in_orders(args, kwargs, iter(self.dim_orders))
        if self.on_shards and torch.is_grad_enabled():
            args, kwargs = _never_without_gradient(args, kwargs)
        return self.call([arg.clone() if i in self.dirty else arg for i, arg in enumerate(args)], kwargs)

    def _first_run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Checks what no probe can see: the real kernel's dtypes, and that it draws nothing from its process's seed."""
        gpus = {tensor.device for tensor in tensors_in(args, kwargs) if tensor.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)]
        before = [generator.get_state() for generator in generators]
        returned = self._run(args, kwargs)
        if not all(torch.equal(state, generator.get_state()) for state, generator in zip(before, generators)):
            # Another thread may have drawn, so only different results prove it.
            with torch.no_grad():
                pairs = zip(tensors_in(returned), tensors_in(self._run(args, kwargs)))
                same = all(a.shape == b.shape and torch.allclose(a, b, 1e-2, equal_nan=True) for a, b in pairs)
            if not same:
                advice = "Define the custom op with tags=(torch.Tag.nondeterministic_seeded,)."
                raise refuse(f"{self.name} draws random numbers, but does not say so.", advice)
        traced = self.returned if isinstance(self.returned, tuple | list) else [self.returned]
        got, wanted = [t.dtype for t in tensors_in(returned)], [out.dtype for out in traced if isinstance(out, Output)]
        if got != wanted:
            advice = "Its results on meta tensors, or those of its register_fake, must be like the real ones."
            raise refuse(f"{self.name} returns {got}, but returned {wanted} when it was traced.", advice)
        self._ran.append(True)
        return returned

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        function = self.function if isinstance(self.function, compat.OpOverload) else self.function.apply
        if not self.autocast:
            return function(*args, **kwargs)
        with autocasting(self.autocast):
            return function(*args, **kwargs)


def _in_orders(args: Sequence[Any], kwargs: Mapping[str, Any], orders: Iterator[DimOrder]) -> Any:
    return with_leaves(lambda arg: next(orders).applied_to(arg) if isinstance(arg, torch.Tensor) else arg, args, kwargs)


def _never_without_gradient(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = {id(tensor): tensor for tensor in tensors_in(args, kwargs) if tensor.requires_grad}
    filled = dict(zip(tensors, _ZerosForNone.apply(*tensors.values()))) if tensors else {}
    return with_leaves(lambda arg: filled.get(id(arg), arg), args, kwargs)


class _ZerosForNone(torch.autograd.Function):
    """Autograd hands a function's backward zeros in place of None."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> Any:
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _described(custom: CustomOpCall, args: list[Any]) -> Any:
    # Autograd does not look inside the lists that an `autograd.Function` is given.
    inputs = tensors_in(args) if isinstance(custom.function, compat.OpOverload) else args
    return _Described.apply(custom.returned, tensors_in(args), *inputs)


class _Described(torch.autograd.Function):
    """Gives meta tensors with the shapes, aliasing and gradient flow that a function was seen to have."""

    @staticmethod
    def forward(ctx: Any, returned: Any, tensors: Sequence[torch.Tensor], *inputs: Any) -> Any:
        constant = []

        def make(out: Any) -> Any:
            if not isinstance(out, Output):
                return out
            memory = probing.meta_tensor(out.shape, out.dtype, out.stride)
            made = memory if out.view_of is None else tensors[out.view_of].as_strided(out.shape, out.stride, 0)
            constant.extend([] if out.differentiable else [made])
            return made

        outputs = tuple(map(make, returned)) if isinstance(returned, tuple | list) else make(returned)
        ctx.mark_non_differentiable(*constant)
        return outputs
