"""Traces PyTorch's higher-order ops, which take a function, by calling that function on tracers.

A loop is unrolled. So each step has the layouts that suit it, and passes and plans see its collectives like any others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.errors import refuse
from shardlang.tracing.call_hook import observed

Tensors = Sequence[torch.Tensor]


def scan(
    combine: Any, init: Tensors, xs: Tensors, additional_inputs: Sequence[Any], mutated_arg_indices: Any = None
) -> Any:
    carry, outputs = init, []
    for row in _rows("scan", xs):
        returned = observed(combine, *carry, *row, *additional_inputs)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise refuse("The function of a scan must return a pair: the next carry, and this step's output.")
        carry, structure = compat.tree_flatten(returned[0])
        if structure != compat.structure_of_init(combine) or list(map(_form, carry)) != list(map(_form, init)):
            what = f"The carry of this scan starts as {_listed(init)}, but its function returns {_listed(carry)}."
            raise refuse(what, "It must keep its structure, shapes and dtypes.")
        outputs.append(returned[1])
    return returned[0], _stacked(outputs)


def map_rows(function: Any, xs: Tensors, args: Sequence[Any], mutated_arg_indices: Any = None) -> Any:
    return _stacked([observed(function, *row, *args) for row in _rows("map", xs)])


def associative_scan(combine: Any, xs: Tensors, additional_inputs: Sequence[Any]) -> Any:
    return observed(compat.associative_scan_in_ops, combine, xs, additional_inputs)


def cond(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return observed(if_true if predicate else if_false, *operands)


def while_loop(goes_on: Any, step: Any, carry: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    while observed(goes_on, *carry, *additional_inputs):
        carry = observed(step, *carry, *additional_inputs)
    return carry


def _rows(name: str, xs: Tensors) -> list[Any]:
    if len(lengths := sorted({len(x) for x in xs})) > 1 or lengths == [0]:
        raise refuse(f"The tensors of a {name} must have one length above 0, but have {lengths}.")
    # The backward of one `unbind` stacks the gradients once. That of each `x[i]` would fill a tensor as large as `x`.
    return list(zip(*(x.unbind() for x in xs)))


def _stacked(trees: Sequence[Any]) -> Any:
    return compat.tree_map(lambda *leaves: None if leaves[0] is None else torch.stack(leaves), *trees)


def _form(x: Any) -> Any:
    return (x.dtype, x.shape) if isinstance(x, torch.Tensor) else None


def _listed(leaves: Sequence[Any]) -> str:
    forms = (f"{x.dtype}{list(x.shape)}".removeprefix("torch.") if _form(x) else repr(x) for x in leaves)
    return f"({', '.join(forms)})"


TRACERS: dict[str, Callable[..., Any]] = {
    "scan": scan,
    "map_impl": map_rows,
    "associative_scan": associative_scan,
    "cond": cond,
    "while_loop": while_loop,
}
"""By the name of the op. Each gets the op's arguments, and runs like the user's own code."""
