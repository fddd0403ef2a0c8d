"""What a compiled program runs as it is: collectives, random ops and the user's own autograd functions.

Each is a call of one custom op, which the compiler may not drop, merge or move. Left to itself it would do so
differently on a rank with an empty shard, and the ranks would hang.
"""

from __future__ import annotations

import functools
import itertools
import json
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.codegen.call_binding import CallBinding, EagerCallMaker, Maker, Phase
from shardlang.communication.autograd_functions import Runner, Wait
from shardlang.communication.backend import Joint
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.selective import OpGraph
from shardlang.communication.shared_memory import shares_memory
from shardlang.graph.eager_ops import EagerOp
from shardlang.language.layout import Shape
from shardlang.language.sizes import Values

Form = tuple[Shape, torch.dtype, torch.device]


_numbers = itertools.count()
_programs: weakref.WeakValueDictionary[int, OpaqueCalls] = weakref.WeakValueDictionary()
_streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The random streams of a call, by the number in its handle."""
_sizes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The same for its `CallSizes`."""
_handles: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""Keeps those streams for as long as the handle's storage lives."""
_records: weakref.WeakValueDictionary[int, _Record] = weakref.WeakValueDictionary()
"""What the backward of an eager op needs, by the number in a handle that keeps it alive in the same way."""


def _call(index: int, forms: str, sizes: Sequence[int], token: torch.Tensor, tensors: Tensors) -> list[torch.Tensor]:
    """The compiler takes each result to be contiguous, and to have memory of its own. The last is the next token."""
    seen, results = {id(tensor.untyped_storage()) for tensor in tensors}, []
    program, _, at = token.tolist()
    for result in _programs[program].functions[index](_sizes[at], tensors):
        storage = result.untyped_storage()
        own = id(storage) not in seen and result.is_contiguous() and storage.nbytes() == result.nbytes
        seen.add(id(storage))
        results.append(result if own else result.clone(memory_format=torch.contiguous_format))
    return [*results, token.clone()]


def _call_on_fakes(
    index: int, forms: str, sizes: Sequence[int], token: torch.Tensor, tensors: Tensors
) -> list[torch.Tensor]:
    rest = iter(sizes)
    results = [
        torch.empty(
            [next(rest) for _ in range(ndim)], dtype=getattr(torch, dtype.removeprefix("torch.")), device=device
        )
        for ndim, dtype, device in json.loads(forms)
    ]
    return [*results, torch.empty_like(token)]


_library = torch.library.Library("shardlang", "FRAGMENT")
_library.define("call(int index, str forms, SymInt[] sizes, Tensor token, Tensor[] tensors) -> Tensor[]")
_library.impl("call", _call, "CompositeExplicitAutograd")
_library.impl("call", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("shardlang::call", _call_on_fakes, lib=_library)
compat.keep_every_call(torch.ops.shardlang.call.default)


def _form(tensor: torch.Tensor) -> Form:
    return tuple(tensor.shape), tensor.dtype, tensor.device


class OpaqueCalls:
    """Makes the opaque calls of one program while the compiler traces it, and keeps them alive."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        _programs[self.number] = self
        self.functions: list[Callable[[Any, Tensors], Tensors]] = []
        """Each takes the `CallSizes` of a call, and real tensors."""
        self.values: Sequence[Values] = ()
        """While the compiler traces, its integers for each local rank's symbols."""
        self.origins: Mapping[int, tuple[int, Phase]] = {}
        """By `id`, the local rank and the phase behind each buffer of the steps that it traces."""
        self.token: torch.Tensor | None = None
        """The handle, which each call takes from the one before. Only data keeps Inductor from reordering them."""

    def handle(self, streams: Any, sizes: Any) -> torch.Tensor:
        """A tensor of numbers that name this program, and one call's random streams and sizes. A copy serves as well.

        The program's number is data, so equal programs have equal text, and share what the compiler caches.
        """
        number = next(_numbers)
        _sizes[id(sizes)] = sizes
        tensor = torch.tensor([self.number, number, id(sizes)], device="cpu")
        if streams is not None:
            _streams[number] = streams
            _handles[tensor.untyped_storage()] = streams
        return tensor

    def call(self, run: Callable[[Any, Tensors], Tensors], tensors: Tensors, results: Sequence[Form]) -> Tensors:
        """Puts `run(sizes, tensors)` into the graph. `results` has the shape, dtype and device of each result."""
        self.functions.append(run)
        forms = json.dumps([(len(shape), dtype, device) for shape, dtype, device in results], default=str)
        sizes = [n for shape, _, _ in results for n in shape]
        arguments = len(self.functions) - 1, forms, sizes, self.token, [t.detach() for t in tensors]
        *returned, self.token = torch.ops.shardlang.call.default(*arguments)
        return returned

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a reshard's autograd function, so that its forward and backward transfers become opaque calls."""

        def hidden(runner: Runner | None) -> Runner | None:
            return runner if runner is None or runner.buckets[0].first.action == "none" else _OpaqueRunner(self, runner)

        @functools.wraps(function)
        def on_hidden(forward: Runner, backward: Runner | None, *args: Any) -> Any:
            return function(hidden(forward), hidden(backward), *args)

        return on_hidden

    def op(self, function: Callable[..., Any], results: Sequence[Form], differentiable: Sequence[bool]) -> Any:
        """Hides one op, whose backward runs it again, since the compiler holds what is saved.

        `function` gives the op's generated function for the `CallSizes` of a call.
        """
        return lambda *args: _OpaqueOp.apply(self, function, results, differentiable, *args)

    def eager_op(self, maker: EagerCallMaker, rank: int, name: str) -> Maker:
        """Hides `sl.route` or `sl.local`. `name` is the global variable of the local `rank` that `maker` makes."""

        def make(binding: CallBinding) -> _HiddenJoint:
            return _HiddenJoint(self, maker.node, rank, name, maker.shapes.at(binding.values))

        return make

    def fresh(self, *tensors: torch.Tensor) -> Tensors:
        """Copies that the compiler cannot see through, so that it really runs a checkpoint again."""
        if not torch.is_grad_enabled():
            return tensors
        return _Fresh.apply(self, *tensors)


class _OpaqueRunner(Runner):
    def __init__(self, opaque_calls: OpaqueCalls, runner: Runner) -> None:
        super().__init__(runner.buckets)
        self.opaque_calls, self.phases = opaque_calls, tuple(opaque_calls.origins[id(b)] for b in runner.buckets)

    def _results(self, tensors: Tensors) -> list[Form]:
        found = [phase.bucket.results(self.opaque_calls.values[rank]) for rank, phase in self.phases]
        return [(shape, dtype, tensors[0].device) for own in found for shape, dtype in own]

    def __call__(self, tensors: Tensors) -> Tensors:
        return self.opaque_calls.call(
            lambda sizes, real: sizes.runner(self.phases)(real), tensors, self._results(tensors)
        )

    def start(self, tensors: Tensors) -> Wait:
        results, waits = self._results(tensors), dict[int, Wait]()

        def start(sizes: Any, real: Tensors) -> Tensors:
            # The compiler uses an input's memory again as soon as this returns. A bucket is a copy, or weights.
            copied = len(real) > 1 and self.buckets[0].first.communicates
            sent = real if copied else [tensor.clone() for tensor in real]
            waits[threading.get_ident()] = sizes.runner(self.phases).start(sent)
            return []

        self.opaque_calls.call(start, tensors, [])
        return lambda: self.opaque_calls.call(lambda *_: waits.pop(threading.get_ident())(), [], results)


class _Fresh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, opaque_calls: OpaqueCalls, *tensors: torch.Tensor) -> Any:
        copies = opaque_calls.call(lambda _, real: real, tensors, [_form(tensor) for tensor in tensors])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(copy for copy, tensor in zip(copies, tensors) if not tensor.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *gradients


class _OpaqueOp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, opaque_calls: OpaqueCalls, function: Any, results: Any, differentiable: Any, *args: torch.Tensor
    ) -> Any:
        ctx.opaque_calls, ctx.function, ctx.differentiable = opaque_calls, function, differentiable
        ctx.save_for_backward(*args)
        flags = [arg.requires_grad for arg in args]
        outputs = opaque_calls.call(
            lambda sizes, real: _own(lambda: _eagerly(function(sizes), real, flags)[1]), args, results
        )
        ctx.mark_non_differentiable(*(out for out, flag in zip(outputs, differentiable) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        args, flags, function = ctx.saved_tensors, ctx.needs_input_grad[4:], ctx.function

        def run(sizes: Any, real: Tensors) -> Tensors:
            leaves, outputs = _eagerly(function(sizes), real[: len(flags)], flags, backward=True)
            roots, seeds = zip(*[(out, g) for out, g in zip(outputs, real[len(flags) :]) if out.requires_grad])
            with compat.plain_eager():
                return torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)

        forms = [_form(arg) for arg, flag in zip(args, flags) if flag]
        found = iter(
            ctx.opaque_calls.call(lambda sizes, real: _own(lambda: run(sizes, real)), [*args, *gradients], forms)
        )
        return None, None, None, None, *(next(found) if flag else None for flag in flags)


@attrs.frozen(eq=False)
class _HiddenJoint(Joint):
    opaque_calls: OpaqueCalls
    node: EagerOp
    rank: int
    name: str
    shapes: Sequence[Shape]

    @property
    def axes(self) -> tuple[str, ...]:
        return self.node.axes

    def count(self) -> int:
        return len(self.shapes)

    def together(self, parts: Sequence[_HiddenJoint], given: Sequence[Sequence[Any]]) -> Tensors:
        names = [(part.rank, part.name) for part in parts]

        def function(sizes: Any, handle: torch.Tensor) -> Callable[..., Tensors]:
            calls = [sizes.made[rank][name] for rank, name in names]
            return functools.partial(calls[0].run_flat, calls, _streams.get(int(handle[1])))

        def without_backward(sizes: Any, real: Tensors) -> Tensors:
            with compat.plain_eager():
                return _own(lambda: function(sizes, real[0])(*(tensor.detach() for tensor in real[1:])))

        values = [(value, shape) for part in parts for value, shape in zip(part.node.outputs, part.shapes)]
        forms = [(shape, value.dtype, value.device) for value, shape in values]
        tensors = [given[0][0], *(tensor for args in given for tensor in args[2:])]
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return self.opaque_calls.call(without_backward, tensors, forms)
        return _RecordedOp.apply(self.opaque_calls, function, forms, [v.requires_grad for v, _ in values], *tensors)


@attrs.frozen(eq=False)
class _Record:
    graph: OpGraph
    others: Tensors


class _RecordedOp(torch.autograd.Function):
    """An op that communicates, and so must not run again. It keeps its autograd graph, and the compiler its inputs."""

    @staticmethod
    def forward(
        ctx: Any, opaque_calls: OpaqueCalls, function: Any, results: Any, differentiable: Any, *args: torch.Tensor
    ) -> Any:
        flags = [arg.requires_grad for arg in args[1:]]

        def run(sizes: Any, real: Tensors) -> Tensors:
            with compat.plain_eager():
                outputs, others = (graph := OpGraph()).run(function(sizes, real[0]), real[1:], flags)
                # The compiler uses the memory of inputs and outputs again.
                reused = {id(tensor.untyped_storage()) for tensor in (*real, *outputs)}
                others = [x.clone() if id(x.untyped_storage()) in reused else x for x in others]
                handle = torch.tensor([number := next(_numbers)], device="cpu")
                _handles[handle.untyped_storage()] = _records[number] = _Record(graph, others)
                return [*outputs, handle]

        *outputs, handle = opaque_calls.call(run, args, [*results, ((1,), torch.int64, torch.device("cpu"))])
        ctx.opaque_calls = opaque_calls
        ctx.save_for_backward(handle, *args[1:])
        ctx.mark_non_differentiable(*(out for out, flag in zip(outputs, differentiable) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        saved, flags = ctx.saved_tensors, ctx.needs_input_grad[5:]

        def run(sizes: Any, real: Tensors) -> Tensors:
            record, inputs, seeds = _records[int(real[0])], real[1 : 1 + len(flags)], real[1 + len(flags) :]
            with compat.plain_eager():
                read = [inputs[index].detach() for index in record.graph.saved.strides]
                found = record.graph.backward(read, record.others, seeds, flags)
                return [torch.zeros_like(x) if g is None else g for x, g, flag in zip(inputs, found, flags) if flag]

        forms = [_form(arg) for arg, flag in zip(saved[1:], flags) if flag]
        found = iter(ctx.opaque_calls.call(lambda *given: _own(lambda: run(*given)), [*saved, *gradients], forms))
        return None, None, None, None, None, *(next(found) if flag else None for flag in flags)


def _own(kernel: Callable[[], Tensors]) -> Tensors:
    """The compiler writes into a result's memory, so one that the kernel still holds is copied."""
    results = [result.detach() for result in kernel()]
    return [result.clone() if shares_memory(result) else result for result in results]


def _eagerly(function: Any, args: Tensors, flags: Sequence[bool], backward: bool = False) -> tuple[Tensors, Tensors]:
    """Runs `function` with autograd. Returns the differentiable inputs, and the outputs. `args[0]` is the handle."""

    def save(tensor: torch.Tensor) -> torch.Tensor:
        # A kernel's backward may write into what it saved, and the compiler takes its operands to stay as they are.
        given = backward and any(compat.same_storage(tensor, arg) for arg in args)
        return tensor.detach().clone() if given else tensor.detach()

    with compat.plain_eager(), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        inputs = [arg.detach().requires_grad_(flag) for arg, flag in zip(args[1:], flags[1:])]
        return [x for x in inputs if x.requires_grad], function(_streams.get(int(args[0][1])), *inputs)
