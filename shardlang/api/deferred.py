"""Puts off the calls of one microbatch, so that a schedule can run their stages later.

The function of `sl.accumulate` runs once for each microbatch, as ordinary Python. Its first call that has stages
returns `Deferred` tensors, and whatever is computed from those is put off too.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat, trees
from shardlang.api.interception import interception
from shardlang.api.shard_fn import ShardFn, builtin
from shardlang.errors import ShardTypeError, refuse, shorten_traceback
from shardlang.language.layout import Layout
from shardlang.pipelines.microbatch import Microbatch, Result
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec
from shardlang.tracing.builder import active
from shardlang.tracing.tracer import Tracer

_METADATA = frozenset(
    "size dim ndimension numel nelement __len__ element_size is_floating_point is_complex get_device".split()  # noqa: SIM905
)
_COMPUTED_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag", "data")
_NEEDS_VALUE = frozenset(
    """
    item tolist numpy __array__ __bool__ __int__ __float__ __index__ __complex__ __format__ is_nonzero
    backward grad register_hook retain_grad __set__ __deepcopy__ __reduce_ex__
    """.split()  # noqa: SIM905
)
_ARITHMETIC = frozenset("add sub mul div __rsub__ __rdiv__ __rtruediv__ __truediv__ add_ sub_ mul_ div_".split())  # noqa: SIM905
_AFTERWARDS = "Keep the tensor, and read it once the step has returned."


class TooEarly(ShardTypeError):
    """Something needs the value of a result that has been put off."""


class Deferred(torch.Tensor):
    """A result of a pipeline's call. It has only a shape and a dtype, until its step turns it into its value."""

    recording: Recording
    result: Result
    plain: bool
    """Whether it is a plain tensor wherever its type allows that, as the results of a parallel module are."""
    aliased: bool

    @staticmethod
    def of(recording: Recording, result: Result, requires_grad: bool, plain: bool) -> Deferred:
        spec = result.spec
        x = compat.make_wrapper(
            Deferred, spec.shapes[0], dtype=spec.dtype, device=spec.device, requires_grad=requires_grad
        )
        x.recording, x.result, x.plain, x.aliased = recording, result, plain, bool(spec.shapes[0])
        return x

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        operands = [x for x in trees.leaves((args, kwargs)) if type(x) is Deferred]
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name not in _COMPUTED_PROPERTIES:
                name = "size" if name == "shape" else "dim"
        if name in _METADATA:
            if name in ("size", "numel", "nelement", "__len__") and len(set(operands[0].result.spec.shapes)) > 1:
                raise refuse(f"The pieces of this {operands[0].result.spec.layout} value differ in shape.")
            with compat.without_torch_function():
                return function(*args, **kwargs)
        if name == "backward" and args[0] is operands[0] and not any(kwargs.values()):
            return operands[0].recording.backward(operands[0])
        if name in _NEEDS_VALUE or not operands:
            raise _too_early(f"{name.strip('_')}()")
        return operands[0].recording.op(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _too_early(str(op))

    def full(self) -> torch.Tensor:
        """As `Sharded.full`."""
        whole = self.recording.op(_whole, (self,), {})
        whole.plain = True
        return whole

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({self.result.spec})"

    __hash__ = object.__hash__


def refuse_deferred(x: Any, caller: str) -> None:
    if type(x) is Deferred:
        raise _too_early(caller)


def _too_early(what: str, advice: str = _AFTERWARDS) -> ShardTypeError:
    what = f"{what} needs a result of a pipeline, which is computed only after all microbatches are known."
    return TooEarly(*refuse(what, advice).args)


def _whole(x: Tracer) -> Any:
    trace, layout = x.builder, x.sharding.with_kind(x.sharding.axes("SPRA"), "I")
    return Tracer.of(trace, trace.convert(x.value, layout, f"full(): {x.sharding.change_to(layout)}"))


@functools.lru_cache(maxsize=2048)
def _one_op(function: Callable[..., Any], writes: bool) -> ShardFn:
    """It returns the op's results, and for each the operand that it is, or shares memory with."""

    def one_op(args: Any, kwargs: Any) -> Any:
        operands = [x for x in trees.leaves((args, kwargs)) if isinstance(x, Tracer)]
        if writes:
            function(first := args[0].clone(), *args[1:], **kwargs)
            return first, [(None, False)]
        returned = function(*args, **kwargs)
        results = [x for x in trees.leaves(returned) if isinstance(x, Tracer)]
        bases = [next((i for i, x in enumerate(operands) if x.memory is y.memory), None) for y in results]
        return returned, [(base, base is not None and operands[base] is y) for base, y in zip(bases, results)]

    one_op.__name__ = one_op.__qualname__ = getattr(function, "__name__", "op")
    return builtin(one_op)


class Recording:
    """Within this, the thread's calls that have stages are put off. `runs` is False for a plan."""

    def __init__(self, runs: bool = True, takes_backward: bool = False) -> None:
        self.microbatch: Microbatch | None = None
        self.loss: Any = None
        """If it `takes_backward`, the result on which `backward()` was called."""
        self._takes_backward = takes_backward
        self._runs, self._open = runs, False
        self._made: list[weakref.ref[Deferred]] = []
        self._piece_axes: tuple[str, ...] = ()

    def __enter__(self) -> Recording:
        self._outer, self._open = (interception.handler, interception.defer), True
        interception.defer = self._first_call
        if interception.handler is not None:
            interception.handler = self._intercept
        return self

    def __exit__(self, *_: object) -> None:
        (interception.handler, interception.defer), self._open = self._outer, False

    def backward(self, loss: Deferred) -> None:
        if not self._takes_backward or self.loss is not None:
            raise _too_early("backward()")
        self.loss = loss

    def finish(self, loss: torch.Tensor) -> list[Deferred]:
        """The loss, and then the other results that the caller still holds. Only those are computed."""
        assert self.microbatch is not None
        if type(loss) is not Deferred or loss.recording is not self:
            advice = "Return the loss that is computed from the pipeline's results."
            raise refuse(
                "The function of sl.accumulate calls a pipeline, but its result does not come from it.", advice
            )
        if any(torch.Size(shape).numel() != 1 for shape in loss.result.spec.shapes):
            raise refuse(f"The function of sl.accumulate must return a scalar, but returns {loss.result.spec}.")
        if not loss.requires_grad:
            raise refuse(
                "The loss of this microbatch has no gradient.", "Is the step under no_grad, or the model frozen?"
            )
        kept = [loss, *(x for made in self._made if (x := made()) is not None and x is not loss)]
        self.microbatch.results, self._made = [x.result for x in kept], []
        return kept

    def _first_call(self, entry: Any, mesh: Mesh, tensors: Sequence[Any]) -> Any:
        interception.handler = self._intercept
        return self._defer(entry, mesh, tensors)

    def _intercept(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        deferred = any(type(x) is Deferred for x in trees.leaves((args, kwargs)))
        if function is not ShardFn.__call__:
            return self.op(function, args, kwargs) if deferred else self._pass_on(function, *args, **kwargs)
        fn, *given = args
        entry, mesh, operands = self._look_up(fn, given, kwargs)
        if deferred and entry.rounds:
            raise _too_early(f"{entry.name}(), which reads values,")
        if deferred or (entry and entry.has_stages):
            return self._defer(entry, mesh, operands)
        # The reads of values have run, and must not run again.
        return (
            entry.run(mesh, operands) if entry and self._outer[0] is None else self._pass_on(function, *args, **kwargs)
        )

    def _pass_on(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, interception.handler = self._outer[0], self._outer[0]
        try:
            return outer(function, *args, **kwargs) if outer else function(*args, **kwargs)
        finally:
            interception.handler = self._intercept

    def _look_up(self, fn: ShardFn, args: Any, kwargs: Any) -> tuple[Any, Any, list[Any]]:
        """The call's cache entry, mesh and tensors. A `Deferred` is looked up as zeros of its type."""
        stand_ins: dict[int, Sharded] = {}
        originals: dict[int, Deferred] = {}

        def stand_in(x: Any) -> Any:
            if type(x) is not Deferred:
                return x
            if x.recording is not self or not self._open:
                raise refuse(
                    "This uses a result of another microbatch, and a pipeline runs them side by side.", _AFTERWARDS
                )
            if id(x) not in stand_ins:
                stand_ins[id(x)] = zeros = zeros_of(self._mesh, x.result.spec, x.requires_grad)
                originals[id(zeros)] = x
            return stand_ins[id(x)]

        if any(type(x) is Deferred for x in trees.leaves((args, kwargs))):
            args, kwargs = trees.map_leaves(stand_in, (args, kwargs))
        handler, interception.handler = interception.handler, None
        try:
            entry, mesh, tensors = fn.look_up(tuple(args), kwargs, self._runs)
        finally:
            interception.handler = handler
        if entry is None and originals:
            raise refuse("A call cannot take both a DTensor and a result of a pipeline.", "Use sl.from_dtensor first.")
        return entry, mesh, [originals.get(id(x), x) for x in tensors]

    @property
    def _mesh(self) -> Mesh:
        assert self.microbatch is not None
        return self.microbatch.mesh

    def _defer(self, entry: Any, mesh: Mesh, tensors: Sequence[Any]) -> Any:
        self.microbatch = self.microbatch or Microbatch(mesh)
        if mesh.backend is not self._mesh.backend:
            raise refuse(f"One microbatch calls pipelines on both {self._mesh} and {mesh}.")
        if any(type(tensors[place]) is Deferred for place in entry.updated if place < len(tensors)):
            raise _too_early(f"The write of {entry.name}() into its argument")
        number = self.microbatch.add(entry, [x.result.wire if type(x) is Deferred else x for x in tensors])
        plain = entry.plain_results or (entry.builtin and all(x.plain for x in tensors if type(x) is Deferred))
        self._piece_axes = self._piece_axes or entry.piece_axes
        results = []
        for index, (spec, requires_grad) in enumerate(zip(entry.specs, entry.differentiable)):
            if entry.plain_results and (pieces := set(entry.piece_axes).intersection(spec.layout.axes("R"))):
                spec = spec.with_layout(spec.layout.with_kind(pieces, "V"))
            results.append(Deferred.of(self, Result((number, index), spec), requires_grad, plain))
        self._made += map(weakref.ref, results)
        return entry.build(results)

    def op(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Puts off one PyTorch function on `Deferred` operands."""
        name = getattr(function, "__name__", "op")
        if active.trace is not None:
            raise refuse("A shard_fn reads a result of a pipeline from outside.", "Pass it as an argument.")
        if compat.in_function_forward():
            raise _too_early("An autograd.Function", "Call it from a shard_fn that takes the result as an argument.")
        writes = (name.endswith("_") and not name.endswith("__")) or name.startswith(
            ("__setitem", "__ia", "__is", "__im", "__id", "__it")
        )
        target = args[0] if writes and args else None
        if writes and (type(target) is not Deferred or target.aliased):
            raise _too_early(f"The write of {name}()", "Use the op that returns a new tensor, as in a = a + b.")
        given = trees.map_leaves(self._operand, (self._with_scalar_tensors(name, args), kwargs))
        try:
            returned, bases = self._defer(*self._look_up(_one_op(function, writes), given, {}))
        except ShardTypeError as error:
            shorten_traceback(error)
            raise _too_early(f"{name}()") if error.needs_data else error from None
        if target is not None:
            target.result = returned.result
            with compat.without_torch_function():
                return target.requires_grad_(returned.requires_grad)
        operands, numbers = [x for x in trees.leaves(given) if isinstance(x, torch.Tensor)], iter(bases)

        def result(x: Any) -> Any:
            if type(x) is not Deferred:
                return x
            base, is_same = next(numbers)
            x.aliased = base is not None
            if base is not None and type(operands[base]) is Deferred:
                operands[base].aliased |= not is_same  # type: ignore[attr-defined]
            return operands[base] if is_same else x

        return trees.map_leaves(result, returned)

    def _with_scalar_tensors(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        """A number that scales the loss may change in every step. As a tensor, it needs no new trace."""
        is_scaled = name in _ARITHMETIC and len(args) == 2 and type(args[1]) in (int, float)
        if is_scaled and args[0].dtype in (torch.float32, torch.float64):
            return args[0], torch.tensor(args[1], dtype=args[0].dtype, device="cpu")
        return args

    def _operand(self, x: Any) -> Any:
        """Where each process has a batch of its own, a plain tensor is this process's piece."""
        if type(x) is not torch.Tensor or not self._piece_axes:
            return x
        mesh, x = self._mesh, x.to(self._mesh.device, copy=not x.requires_grad)
        layout = Layout.whole(mesh.backend.shape, x.ndim).with_kind(self._piece_axes, "V")
        return wrap(mesh, Spec.of(mesh.backend, layout, [tuple(x.shape)], x.dtype, x.device), [x])


def zeros_of(mesh: Mesh, spec: Spec, requires_grad: bool) -> Sharded:
    zero = torch.zeros((), dtype=spec.dtype, device="meta" if spec.backend.kind == "abstract" else spec.device)
    shapes = map(spec.layout.local_shape, spec.shapes, spec.backend.coords)
    return wrap(mesh, spec, [zero.expand(shape).detach().requires_grad_(requires_grad) for shape in shapes])
