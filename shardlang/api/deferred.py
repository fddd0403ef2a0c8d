"""`Deferred`: a placeholder for the result of a call that `sl.accumulate` has recorded, but not yet run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardlang import compat, trees
from shardlang.errors import ShardTypeError, Source, refuse
from shardlang.pipelines.microbatch import Result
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
AFTERWARDS = "Keep the tensor, and read it once the step has returned."


class TooEarly(ShardTypeError):
    """Raised when code needs the value of a `Deferred` before its step has run."""


class Deferred(torch.Tensor):
    """A tensor with only a shape and a dtype. Once the step has run, it is swapped in place for the real result."""

    recording: Any
    result: Result
    plain: bool
    """Whether it becomes a plain tensor if its type allows that, as the results of a parallel module do."""
    aliased: bool
    """Whether another tensor may share its memory. If so, an in-place op on it is refused."""

    @staticmethod
    def of(recording: Any, result: Result, plain: bool) -> Deferred:
        spec, flows = result.spec, result.requires_grad
        x = compat.make_wrapper(Deferred, spec.shapes[0], dtype=spec.dtype, device=spec.device, requires_grad=flows)
        x.__dict__ = {"recording": recording, "result": result, "plain": plain, "aliased": bool(spec.shapes[0])}
        return x

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        leads = args and type(args[0]) is Deferred
        operands = args[:1] if leads else [x for x in trees.leaves((args, kwargs)) if type(x) is Deferred]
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
            raise too_early(f"{name.strip('_')}()")
        return operands[0].recording.op(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise too_early(str(op))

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
        raise too_early(caller)


def too_early(what: str, advice: str = AFTERWARDS, source: Source | None = None) -> ShardTypeError:
    what = f"{what} needs a result of a pipeline, which is computed only after all microbatches are known."
    return TooEarly(*refuse(what, advice, source).args)


def _whole(x: Tracer) -> Any:
    trace, layout = x.builder, x.sharding.with_kind(x.sharding.axes("SPRA"), "I")
    return Tracer.of(trace, trace.convert(x.value, layout, f"full(): {x.sharding.change_to(layout)}"))
