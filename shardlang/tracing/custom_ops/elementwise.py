"""Recognises an `autograd.Function` that works element by element, so that it runs on shards without a rule.

Its forward and backward are not traced and have no guards, so one run must show what every run does. They qualify only
if their code has no branch and no side effect, asks no tensor for its shape or values, and runs only pointwise ops.
"""

from __future__ import annotations

import dis
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardlang import compat
from shardlang.errors import is_users
from shardlang.graph import probing
from shardlang.rules.table import ops_named
from shardlang.tracing.call_hook import CallHook
from shardlang.tracing.constants import tensors_in
from shardlang.tracing.custom_ops.calls import CustomOpCall, Output

_ALSO_POINTWISE = frozenset(
    ops_named("alias detach _to_copy scalar_tensor lift_fresh zeros_like ones_like full_like where masked_fill")
)
_SHAPE = (2, 3)


def is_elementwise(custom: CustomOpCall, args: Sequence[Any]) -> bool:
    """`custom` describes the call of a function on `args`, which are tracers."""
    outputs = list(custom.returned) if isinstance(custom.returned, tuple | list) else [custom.returned]
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if isinstance(custom.function, compat.OpOverload) or custom.random or custom.dirty or not outputs:
        return False
    if not all(isinstance(out, Output) for out in outputs) or len(tensors) != len(tensors_in(args)):
        return False
    shaped = [*outputs, *(tensor for tensor in tensors if tensor.ndim or tensor.requires_grad)]
    if any(tuple(x.shape) != outputs[0].shape for x in shaped):
        return False
    needs_gradient = tuple(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    forms = {id(tensor): (_SHAPE if tensor.ndim else (), tensor.dtype) for tensor in tensors}
    with probing.isolated():
        examples = [probing.meta_tensor(*forms[id(arg)]) if id(arg) in forms else arg for arg in args]
        seeds = [probing.meta_tensor(_SHAPE, out.dtype) for out in outputs]
        watch = _Watch()
        _without_addresses([*examples, *seeds])
        try:
            with compat.as_if_called_from_python(), watch, CallHook(watch.note_code):
                _forward_and_backward(custom.function, _Context(needs_gradient), examples, seeds)
        except Exception:
            return False
    return not watch.failed and all(_is_straight(code) for code in watch.codes if is_users(code.co_filename))


def _without_addresses(found: Any) -> None:
    """A kernel that was launched on a meta tensor's null pointer would end the process."""
    for tensor in tensors_in(found):
        if tensor.is_meta:
            compat.forbid_data_access(tensor)


class _Context:
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


def _forward_and_backward(function: Any, ctx: _Context, args: Sequence[Any], seeds: Sequence[torch.Tensor]) -> None:
    if function.setup_context is torch.autograd.Function.setup_context:
        function.forward(ctx, *args)
    else:
        function.setup_context(ctx, tuple(args), function.forward(*args))
    if any(ctx.needs_input_grad):
        function.backward(ctx, *seeds)


class _Watch(TorchFunctionMode):
    """Notes whether anything is done with tensors besides pointwise ops that are called from Python."""

    def __init__(self) -> None:
        super().__init__()
        self.failed = self.called = False
        self.ops = _Ops(self)
        self.codes: set[types.CodeType] = set()
        """The Python code that ran, apart from what PyTorch ran for its own functions."""

    def note_code(self, frame: types.FrameType, *_: Any) -> None:
        if not self.called:
            self.codes.add(frame.f_code)

    def __enter__(self) -> Any:
        self.ops.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.ops.__exit__(*error)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.view_as:
            # `x.view_as(x)` is how a forward returns its argument.
            function, args = torch.Tensor.detach, args[:1]
        self.called = True
        with compat.without_torch_function():
            returned = function(*args, **(kwargs or {}))
        self.called = False
        self.failed |= not isinstance(returned, torch.Tensor | torch.dtype)
        if self.failed:
            raise NotImplementedError("This function is not elementwise, so the rest of it need not run.")
        return returned


class _Ops(compat.DispatchMode):
    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.without_torch_function():
            pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket in _ALSO_POINTWISE
            own = all(tensor.is_meta or not tensor.ndim for tensor in tensors_in(args, kwargs))
            # An op that no Python call accounts for comes from TorchScript or C++, which may have read a shape.
            self.watch.failed |= not (pointwise and own and self.watch.called and op.namespace == "aten")
            _without_addresses(returned := op(*args, **(kwargs or {})))
            return returned


def _is_straight(code: types.CodeType) -> bool:
    """Whether the code has no branch or loop, and leaves nothing behind except on `ctx`."""
    instructions = list(dis.get_instructions(code))
    for before, instruction in itertools.pairwise(instructions):
        name, owner = instruction.opname, before.argval[-1] if isinstance(before.argval, tuple) else before.argval
        stores = name.startswith("STORE") and not name.startswith("STORE_FAST")
        if "JUMP" in name or "FOR_ITER" in name or (stores and (name, owner) != ("STORE_ATTR", "ctx")):
            return False
    # A call whose result is dropped, such as `seen.append(gradient)`, is made for its effect.
    dropped = sum(instruction.opname == "POP_TOP" for instruction in instructions)
    return dropped <= sum(instruction.argval == "save_for_backward" for instruction in instructions)
