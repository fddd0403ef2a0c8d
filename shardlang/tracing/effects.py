"""Traces calls that have an effect and no result: `sl.debug.print`, and the error checks of `torch.linalg`."""

from __future__ import annotations

import string
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat, trees
from shardlang.errors import refuse
from shardlang.graph.nodes import Effect, Op, Ref, Value
from shardlang.graph.per_rank import PerRank
from shardlang.language.chunks import Split
from shardlang.language.layout import Layout, latest_stages
from shardlang.language.mesh_shape import Coords
from shardlang.tracing.builder import Trace
from shardlang.tracing.lifting import lift
from shardlang.tracing.retyping import convert
from shardlang.tracing.vmap import batch_of

_CPU = torch.device("cpu")
_PASSED = (torch.Tensor, torch.Size, int)
"""What a print gets in each call. Sizes are among it, because one trace may serve many."""


def add_effect(trace: Trace, name: str, effect: Effect, inputs: Sequence[Value], args: Sequence[Any]) -> None:
    """Has each rank call `effect(*args)` at this point of every call."""
    layout = Layout.whole(trace.mesh, 0).with_stages(latest_stages(value.layout for value in inputs))
    token = Value((), torch.bool, _CPU, layout, False)
    place: dict[str, Any] = {"source": trace.source, "region": trace.region}
    trace.add(Op(inputs=(*inputs,), outputs=(token,), name=name, target=effect, args=(*args,), reaches=((),), **place))


class _LinalgCheck(Effect):
    def run(self, info: torch.Tensor, name: str, is_matrix: bool) -> None:  # type: ignore[override]
        compat.CHECK_LINALG_ERRORS(info, name, is_matrix=is_matrix)


def check_linalg_errors(trace: Trace, info: torch.Tensor, name: str, *, is_matrix: bool) -> None:
    """Under `torch.vmap`, an op such as `linalg.inv` reaches the trace as `inv_ex` and this check of its status."""
    add_effect(trace, "check_errors", _LinalgCheck(), [lift(trace, info).value], [Ref(0), name, is_matrix])


@attrs.frozen
class _Coordinates(PerRank):
    """The rank's position along the axis of each split."""

    def at(self, coords: Coords) -> Any:
        return tuple(coords[split.axis] for split in self.splits)


@attrs.frozen
class _Blank:
    """The place of a tensor or a size among the arguments of a print."""

    is_size: bool


@attrs.frozen(eq=False)
class _Print(Effect):
    text: str
    arguments: Any
    """`(args, kwargs)`, with blanks."""
    axes: tuple[str, ...]
    varying: tuple[str, ...]
    staged: str = ""
    """An axis along which only one rank runs this."""

    def on_one_stage(self, axis: str) -> Effect:
        return attrs.evolve(self, staged=axis)

    def run(self, position: Sequence[int], *passed: Any) -> None:  # type: ignore[override]
        rest = iter(passed)

        def fill(leaf: Any) -> Any:
            return leaf if type(leaf) is not _Blank else torch.Size(next(rest)) if leaf.is_size else next(rest)

        coords = {axis: at for axis, at in zip(self.axes, position) if axis != self.staged}
        print_on_rank(self.text, trees.map_leaves(fill, self.arguments), coords, self.varying)


def print_on_rank(text: str, arguments: Any, coords: Coords, varying: Sequence[str]) -> None:
    """Of the ranks that hold the same values, the first prints. Along the `varying` axes, each names itself."""
    recomputing = compat.in_backward() and torch.is_grad_enabled()
    if recomputing or any(position for axis, position in coords.items() if axis not in varying):
        return
    args, kwargs = arguments
    rank = f"[{', '.join(f'{axis}={coords[axis]}' for axis in varying)}] " if varying else ""
    # One write, so that the lines of several processes do not mix.
    print(f"{rank}{text.format(*args, **kwargs)}\n", end="", flush=True)


class _Rehearsal(string.Formatter):
    """Finds what `str.format` would reject, without writing out a tensor."""

    def convert_field(self, value: Any, conversion: Any) -> Any:
        return super().convert_field("" if conversion else value, conversion)

    def format_field(self, value: Any, spec: str) -> str:
        return format(value, spec) if spec else "1"


def check_format(text: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuses a print on every rank, before the one that prints could fail alone."""
    advice = 'It takes a format string and then values, as in sl.debug.print("loss {:.3f}", loss).'
    if not isinstance(text, str):
        raise refuse(f"sl.debug.print got a {type(text).__name__} as its first argument.", advice)

    def example(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            leaf = compat.unbatched(leaf)[0]
            return torch.zeros((), dtype=leaf.dtype, device=_CPU).expand([2**10] * leaf.ndim)
        return 1 if isinstance(leaf, torch.SymInt) else leaf

    with compat.plain_eager():
        try:
            _Rehearsal().vformat(text, *trees.map_leaves(example, (args, kwargs)))
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            what = f"sl.debug.print cannot fill {text!r} with these values: {type(error).__name__}: {error}"
            raise refuse(what, advice) from None


def trace_print(trace: Trace, text: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    inputs: list[Value] = []
    passed: list[Any] = []

    def blank(leaf: Any) -> Any:
        if not isinstance(leaf, _PASSED):
            return leaf
        if isinstance(leaf, torch.Tensor):
            inputs.append(_whole(trace, batch_of(trace, leaf)[0]))
            passed.append(Ref(len(inputs) - 1))
        else:
            passed.append(tuple(leaf) if isinstance(leaf, torch.Size) else leaf)
        return _Blank(isinstance(leaf, torch.Size))

    with trace:
        arguments, mesh = trees.map_leaves(blank, (args, kwargs)), trace.mesh
        varying = mesh.real([axis for value in inputs for axis in value.layout.axes("V")])
        position = _Coordinates(mesh.ranks, tuple(Split(axis, mesh.size(axis)) for axis in mesh.axes))
        add_effect(trace, "debug_print", _Print(text, arguments, (*mesh.axes,), varying), inputs, [position, *passed])


def _whole(trace: Trace, x: Any) -> Value:
    """The value without splits or pending sums. It is detached first, so the rest of the program stays as it was."""
    known = [version for version in trace.versions(x.value) if not version.layout.axes("SPA")]
    value = (x.of(trace, known[0]) if known else x).detach().value
    return convert(trace, value, value.layout.with_kind(value.layout.axes("SPA"), "I"), "sl.debug.print")
