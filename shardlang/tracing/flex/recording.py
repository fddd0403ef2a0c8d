"""Records a score or mask function as straight-line Python, so that the user's own code runs only while it is traced.

The function is called on stand-ins for its scalar arguments. Each call of PyTorch that depends on them becomes a line
of the source. Any other is traced as usual, and the tensors that the lines read become operands of the attention.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import torch
from torch.overrides import TorchFunctionMode

from shardlang import compat, trees
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph import probing
from shardlang.graph.nodes import map_args
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.lifting import lift
from shardlang.tracing.tracer import Tracer

_Tensor: Any = torch.Tensor
_INDICES = ("b", "h", "q")
_READS_VALUE = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}
_OPERATORS = {"__rsub__": "-", "__rdiv__": "/", "__rtruediv__": "/", "__rfloordiv__": "//", "__rmod__": "%"}
_OPERATORS |= {"__rpow__": "**", "__rlshift__": "<<", "__rrshift__": ">>"}
"""The reflected operators, which Dynamo follows only when they are written as operators."""


@attrs.frozen
class Recorded:
    source: str
    """Defines `modify(score, b, h, q, kv, own_b, own_h, own_q, *tensors)`. An `own_` index counts a rank's rows."""
    tensors: list[Any]
    dims: list[str]
    """As `rules/attention/flex.py` describes them."""


class _Variable(torch.Tensor):
    """A variable of the source. `example` is a meta tensor like it."""

    variable: str
    example: torch.Tensor

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def of(name: str, example: torch.Tensor, device: torch.device) -> _Variable:
        self: Any = compat.make_wrapper(_Variable, example.shape, dtype=example.dtype, device=device)
        self.variable, self.example = name, example
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise _escaped()


def _escaped() -> ShardTypeError:
    advice = "Use only PyTorch's own ops on them, and no autograd.Function. Do not keep them."
    return refuse("The arguments of a score or mask function cannot be traced here.", advice)


@attrs.define(eq=False)
class _Read:
    """A tensor from outside the function."""

    name: str
    tracer: Tracer
    example: torch.Tensor
    indices: list[Sequence[Any]] = attrs.Factory(list)
    """For each use, the variable that indexes each leading dimension."""

    def dims(self, sizes: Sequence[int]) -> str:
        found, wanted = "", dict(zip(_INDICES, sizes))
        for dim, n in enumerate(self.example.shape):
            name, *others = {index[dim] if dim < len(index) else "_" for index in self.indices}
            found += name if not others and wanted.get(name) == n and name not in found else "_"
        return found


class _Recorder(TorchFunctionMode):
    def __init__(self, trace: Trace, device: torch.device) -> None:
        super().__init__()
        self.trace, self.device, self.grad_enabled = trace, device, torch.is_grad_enabled()
        self.lines: list[str] = []
        self.reads: dict[Any, _Read] = {}
        self.lookups: dict[int, tuple[_Read, list[str]]] = {}
        """By line, where a tensor from outside is indexed: that tensor, and the indices."""

    @unobserved
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(isinstance(leaf, _Variable) for leaf in trees.leaves((args, kwargs))):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in _READS_VALUE:
            what = "A score or mask function cannot branch on its arguments, or turn them into numbers."
            raise refuse(what, "Use torch.where, & and |.")
        if function == _Tensor.device.__get__:
            return self.device
        if function is _Tensor.__getitem__:
            args = (args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        args, kwargs = trees.map_leaves(self.operand, (args, kwargs))
        grad_enabled = torch.is_grad_enabled()
        with compat.plain_eager(), torch.set_grad_enabled(grad_enabled):
            example = _on_examples(function, args, kwargs)
        if not isinstance(example, torch.Tensor):
            if any(isinstance(leaf, torch.Tensor) for leaf in trees.leaves(example)) or name == "__setitem__":
                raise refuse(f"{name} cannot be used in a score or mask function.", "Use elementwise ops and indexing.")
            return example
        if args and isinstance(args[0], _Read) and compat.version(args[0].example):
            raise refuse("A score or mask function cannot write into a tensor from outside.", "Compute a new value.")
        result = f"t{len(self.lines)}"
        call = self.call(function, args, kwargs)
        self.lines.append(f"{result} = {call}" + ".detach()" * (self.grad_enabled and not grad_enabled))
        return _Variable.of(result, example, self.device)

    def operand(self, arg: Any) -> Any:
        if isinstance(arg, _Variable) or not isinstance(arg, torch.Tensor):
            return arg
        tracer = lift(self.trace, arg)
        value = tracer.value
        if value not in self.reads:
            with compat.plain_eager():
                example = probing.meta_tensor(value.shape, value.dtype).requires_grad_(value.requires_grad)
            # The user's tracer may be written into later.
            self.reads[value] = _Read(f"x{len(self.reads)}", Tracer.of(self.trace, value), example)
        return self.reads[value]

    def call(self, function: Any, args: Any, kwargs: Any) -> str:
        if function is _Tensor.__getitem__:
            x, index = args
            items = [self.text(item) for item in index]
            scalars = all(type(i) is int or (isinstance(i, _Variable | _Read) and not i.example.ndim) for i in index)
            if isinstance(x, _Read) and scalars:
                x.indices.append(items)
                self.lookups[len(self.lines)] = x, items
                # `source` fills this in, once all uses of the tensor are known.
                return ""
            return f"index({self.text(x)}, ({', '.join(items)},))"
        texts = [*map(self.text, args), *(f"{name}={self.text(arg)}" for name, arg in kwargs.items())]
        if isinstance(function, compat.OpOverload | compat.OpOverloadPacket):
            path = f"torch.ops.{function}"
        else:
            path = torch.overrides.resolve_name(function) or ""
        if not re.fullmatch(r"torch(\.\w+)+", path):
            raise refuse(f"{function} cannot be used in a score or mask function.", "Use PyTorch's own ops.")
        method = path.removeprefix("torch.Tensor.")
        if method in _OPERATORS:
            return f"({texts[1]}) {_OPERATORS[method]} {texts[0]}"
        if method.endswith(".__get__"):
            return f"{texts[0]}.{method.removesuffix('.__get__')}"
        return f"{path}({', '.join(texts)})" if method == path else f"{texts[0]}.{method}({', '.join(texts[1:])})"

    def text(self, arg: Any) -> str:
        if isinstance(arg, _Variable):
            return arg.variable
        if isinstance(arg, _Read):
            arg.indices.append(())
            return arg.name
        if type(arg) in (tuple, list, torch.Size):
            return f"({''.join(self.text(item) + ', ' for item in arg)})"
        if isinstance(arg, slice):
            return f"slice{self.text((arg.start, arg.stop, arg.step))}"
        if isinstance(arg, torch.device):
            return "kv.device"
        if arg is None or arg is ... or type(arg) in (bool, str, torch.dtype, torch.memory_format, torch.layout):
            return repr(arg)
        if hasattr(arg, "__index__"):
            return repr(int(arg))
        if hasattr(arg, "__float__"):
            return repr(number) if math.isfinite(number := float(arg)) else f"float('{number}')"
        raise refuse(f"A {type(arg).__name__} cannot be an operand in a score or mask function.")

    def source(self, returned: str, sizes: Sequence[int]) -> str:
        lines = list(self.lines)
        for number, (read, items) in self.lookups.items():
            own = [item if letter == "_" else f"own_{letter}" for item, letter in zip(items, read.dims(sizes))]
            lines[number] = lines[number].replace("= ", f"= index({read.name}, ({', '.join(own)},))")
        parameters = ["score, b, h, q, kv, own_b, own_h, own_q", *(read.name for read in self.reads.values())]
        return "\n    ".join([f"def modify({', '.join(parameters)}):", *lines, f"return {returned}"])


def _on_examples(function: Any, args: Any, kwargs: Any) -> Any:
    def example(arg: Any) -> Any:
        return arg.example if isinstance(arg, _Variable | _Read) else arg

    if function is _Tensor.__getitem__:
        index = map_args(example, args[1])
        return args[0].example[tuple(0 if isinstance(i, torch.Tensor) and not i.ndim else i for i in index)]
    if "device" in kwargs:
        kwargs = {**kwargs, "device": probing.META}
    return probing.call(function, args, kwargs, example)


def record(
    trace: Trace, function: Callable[..., Any], score: torch.dtype | None, sizes: Sequence[int], device: torch.device
) -> Recorded:
    """Records a mask function, or a score function for scores of the dtype `score`.

    `sizes` are the numbers of batch rows, heads and queries.
    """
    names = dict.fromkeys([*_INDICES, "kv"], torch.int64)
    with compat.plain_eager():
        examples = {n: probing.meta_tensor((), d) for n, d in ({"score": score} | names).items() if d is not None}
        arguments = [_Variable.of(name, example, device) for name, example in examples.items()]
    with _Recorder(trace, device) as recorder:
        returned = function(*arguments)
    if any(isinstance(tensor, _Variable) for tensor, _ in trace.closed_over.values()):
        raise _escaped()
    result, kind = recorder.operand(returned), "mask" if score is None else "score"
    if not isinstance(result, _Variable | _Read) or result.example.ndim:
        raise refuse(f"A {kind} function must return a tensor with no dimensions.")
    if score is None and result.example.dtype != torch.bool:
        raise refuse(f"A mask function must return torch.bool, but this one returns {result.example.dtype}.")
    source, reads = recorder.source(recorder.text(result), sizes), list(recorder.reads.values())
    flowing = probing.differentiated_inputs(result.example, [read.example for read in reads])
    tensors = [read.tracer if i in flowing else read.tracer.detach() for i, read in enumerate(reads)]
    return Recorded(source, tensors, [read.dims(sizes) for read in reads])
