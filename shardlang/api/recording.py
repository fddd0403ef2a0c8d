"""Records the calls of one microbatch instead of running them, so that a schedule can run their stages later.

The function of `sl.accumulate` runs once for each microbatch, as ordinary Python. Its first call that has stages
returns `Deferred` tensors, and any op on those is deferred too.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardlang import compat, trees
from shardlang.api.deferred import AFTERWARDS, Deferred, too_early
from shardlang.api.interception import interception
from shardlang.api.shard_fn import ShardFn, builtin
from shardlang.api.stale_buffers import StaleBuffers
from shardlang.cache.keys import ambient, leaf_key
from shardlang.cache.reads.stages import Stage
from shardlang.errors import ShardTypeError, refuse, shorten_traceback
from shardlang.language import limits
from shardlang.language.layout import Layout
from shardlang.pipelines.microbatch import Microbatch, Operands, Result
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec
from shardlang.tracing.builder import active
from shardlang.tracing.tracer import Tracer

_ARITHMETIC = frozenset("add sub mul div __rsub__ __rdiv__ __rtruediv__ __truediv__ add_ sub_ mul_ div_".split())  # noqa: SIM905
_WRITES = ("__setitem", "__iadd", "__isub", "__imul", "__idiv", "__itrue", "__ipow", "__imod", "__ifloor")
_warned: dict[Any, Any] = {}


@functools.lru_cache(maxsize=2048)
def _one_op(function: Callable[..., Any], writes: bool) -> tuple[ShardFn, dict[Any, Any]]:
    """Wraps one PyTorch function as a `shard_fn` that returns its results, and which operand each of them aliases.

    The dict caches its entries under cheaper keys. Speed matters, because no stage starts until all ops are recorded.
    """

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
    return builtin(one_op), {}


class Recording:
    """A context that defers this thread's calls that have stages. `runs` is False when only making a plan."""

    def __init__(
        self, known: dict[Any, Operands], stale: StaleBuffers, runs: bool = True, takes_backward: bool = False
    ) -> None:
        """The microbatches of a step share `known` and `stale`."""
        self._known, self._stale = known, stale
        self.microbatch: Microbatch | None = None
        self.loss: Any = None
        """With `takes_backward`, the result on which the user's code called `backward()`."""
        self._takes_backward = takes_backward
        self._runs, self._open = runs, False
        self._made: list[weakref.ref[Deferred]] = []
        self._piece_axes: tuple[str, ...] = ()

    def __enter__(self) -> Recording:
        self._outer, self._open = (interception.handler, interception.defer), True
        interception.defer = self._first_call
        if interception.handler is not None or self._stale:
            interception.handler = self._intercept
        self._stale.hide()
        return self

    def __exit__(self, *_: object) -> None:
        (interception.handler, interception.defer), self._open = self._outer, False
        self._stale.reveal()

    def backward(self, loss: Deferred) -> None:
        if not self._takes_backward or self.loss is not None:
            raise too_early("backward()")
        self.loss = loss

    def finish(self, loss: torch.Tensor) -> list[Deferred]:
        """Returns the loss, and then the other results that the caller still refers to. Only these are computed."""
        assert self.microbatch is not None
        if type(loss) is not Deferred or loss.recording is not self:
            advice = "Return the loss that is computed from the pipeline's results."
            raise refuse(
                "The function of sl.accumulate calls a pipeline, but its result does not come from it.", advice
            )
        if any(torch.Size(shape).numel() != 1 for shape in loss.result.spec.shapes):
            raise refuse(f"The function of sl.accumulate must return a scalar, but returns {loss.result.spec}.")
        if not loss.result.requires_grad:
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
            raise too_early(f"{entry.name}(), which reads values,")
        if deferred or (entry and entry.has_stages):
            return self._defer(entry, mesh, operands)
        # The lookup has already run the call's reads of values, so run its entry directly to avoid repeating them.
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
            self._check_own(x)
            if id(x) not in stand_ins:
                stand_ins[id(x)] = zeros = zeros_of(self._mesh, x.result.spec, x.result.requires_grad)
                originals[id(zeros)] = x
            return stand_ins[id(x)]

        if any(type(x) is Deferred for x in trees.leaves((args, kwargs))):
            args, kwargs = trees.map_leaves(stand_in, (args, kwargs))
        handler, interception.handler = interception.handler, None
        self._stale.reveal()
        try:
            entry, mesh, tensors = fn.look_up(tuple(args), kwargs, self._runs)
        finally:
            interception.handler = handler
            self._stale.hide()
        for each in entry.rounds if entry and self._stale else ():
            self._stale.check(each.operands(tensors), str(each.first.read.what), each.first.read.source)
        if entry is None and originals:
            raise refuse("A call cannot take both a DTensor and a result of a pipeline.", "Use sl.from_dtensor first.")
        return entry, mesh, [originals.get(id(x), x) for x in tensors]

    def _check_own(self, x: Deferred) -> None:
        if x.recording is not self or not self._open:
            raise refuse("This uses a result of another microbatch, and a pipeline runs them side by side.", AFTERWARDS)

    @property
    def _mesh(self) -> Mesh:
        assert self.microbatch is not None
        return self.microbatch.mesh

    def _defer(self, entry: Any, mesh: Mesh, tensors: Sequence[Any]) -> Any:
        self.microbatch = self.microbatch or Microbatch(mesh, self._known)
        if mesh.backend is not self._mesh.backend:
            raise refuse(f"One microbatch calls pipelines on both {self._mesh} and {mesh}.")
        if any(type(tensors[place]) is Deferred for place in entry.updated if place < len(tensors)):
            raise too_early(f"The write of {entry.name}() into its argument")
        for each in entry.rounds:
            _warn_if_it_runs_stages(each.first)
        self._stale.reveal()
        number = self.microbatch.add(entry, [x.result.wire if type(x) is Deferred else x for x in tensors])
        self._stale.hide(self.microbatch.written)
        plain = entry.plain_results or (entry.builtin and all(x.plain for x in tensors if type(x) is Deferred))
        self._piece_axes = self._piece_axes or entry.piece_axes
        results = []
        for index, (spec, requires_grad) in enumerate(zip(entry.specs, entry.differentiable)):
            if entry.plain_results and (pieces := set(entry.piece_axes).intersection(spec.layout.axes("R"))):
                spec = spec.with_layout(spec.layout.with_kind(pieces, "V"))
            results.append(Deferred.of(self, Result((number, index), spec, requires_grad), plain))
        self._made += map(weakref.ref, results)
        return entry.build(results)

    def op(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Defers one PyTorch function that has `Deferred` operands."""
        name = getattr(function, "__name__", "op")
        if active.trace is not None:
            raise refuse("A shard_fn reads a result of a pipeline from outside.", "Pass it as an argument.")
        if compat.in_function_forward():
            raise too_early("An autograd.Function", "Call it from a shard_fn that takes the result as an argument.")
        writes = (name.endswith("_") and not name.endswith("__")) or name.startswith(_WRITES)
        writes = writes or kwargs.get("inplace") is True
        target = args[0] if writes and args else None
        if writes and (type(target) is not Deferred or target.aliased):
            raise too_early(f"The write of {name}()", "Use the op that returns a new tensor, as in a = a + b.")
        given = self._with_scalar_tensors(name, args), kwargs
        try:
            entry, operands = self._look_up_op(*_one_op(function, writes), *self._as_pieces(given))
            returned, bases = self._defer(entry, self._mesh, operands)
        except ShardTypeError as error:
            shorten_traceback(error)
            if error.is_write:
                raise too_early(f"The write of {name}()", "Make this layer a part of the parallel model.") from None
            raise too_early(f"{name}()") if error.needs_data else error from None
        if target is not None:
            target.result = returned.result
            with compat.without_torch_function():
                return target.requires_grad_(returned.result.requires_grad)
        numbers = iter(bases)

        def result(x: Any) -> Any:
            if type(x) is not Deferred:
                return x
            base, is_same = next(numbers)
            x.aliased = base is not None
            if base is not None and type(operands[base]) is Deferred:
                operands[base].aliased |= not is_same
            return operands[base] if is_same else x

        return result(returned) if type(returned) is Deferred else trees.map_leaves(result, returned)

    def _look_up_op(self, fn: ShardFn, known: dict[Any, Any], args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        if kwargs or any(type(x) in (list, tuple, Sharded) for x in args):
            return self._look_up(fn, (args, kwargs), {})[::2]
        for x in args:
            if type(x) is Deferred:
                self._check_own(x)
        key = (
            ambient(),
            *[(x.result.spec, x.result.requires_grad) if type(x) is Deferred else leaf_key(x) for x in args],
        )
        if key not in known:
            if len(known) >= limits.CACHED_TRACES:
                known.clear()
            known[key] = self._look_up(fn, (args, kwargs), {})[0]
        return known[key], [x for x in args if isinstance(x, torch.Tensor)]

    def _with_scalar_tensors(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        """Turns a Python number in arithmetic into a tensor, so that a changing loss scale causes no new trace."""
        is_scaled = name in _ARITHMETIC and len(args) == 2 and type(args[1]) in (int, float)
        if is_scaled and (dtype := args[0].result.spec.dtype) in (torch.float32, torch.float64):
            return args[0], torch.scalar_tensor(args[1], dtype=dtype, device="cpu")
        return args

    def _as_pieces(self, tree: Any) -> Any:
        """If the model's inputs are `V`, wraps each plain tensor as this process's piece of a `V` value."""
        return trees.map_leaves(self._as_piece, tree) if self._piece_axes else tree

    def _as_piece(self, x: Any) -> Any:
        if type(x) is not torch.Tensor:
            return x
        mesh, x = self._mesh, x.to(self._mesh.device, copy=not x.requires_grad)
        layout = Layout.whole(mesh.backend.shape, x.ndim).with_kind(self._piece_axes, "V")
        return wrap(mesh, Spec.of(mesh.backend, layout, [tuple(x.shape)], x.dtype, x.device), [x])


def _warn_if_it_runs_stages(stage: Stage) -> None:
    if any(value.requires_grad and value.layout.stages for value in stage.checked.outputs):
        message = (
            f"{stage.read.what} reads an activation, so each microbatch runs up to this line at once, stage after "
            "stage, and keeps those activations until the step ends. For a pipeline, use torch.where in its place."
        )
        warnings.warn_explicit(message, UserWarning, stage.read.source.file, stage.read.source.line, registry=_warned)


def zeros_of(mesh: Mesh, spec: Spec, requires_grad: bool) -> Sharded:
    zero = torch.zeros((), dtype=spec.dtype, device="meta" if spec.backend.kind == "abstract" else spec.device)
    shapes = map(spec.layout.local_shape, spec.shapes, spec.backend.coords)
    return wrap(mesh, spec, [zero.expand(shape).detach().requires_grad_(requires_grad) for shape in shapes])
