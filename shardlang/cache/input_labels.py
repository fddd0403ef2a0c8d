"""Names the inputs of a traced call alike on every rank, so that ranks can compare them."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from shardlang import trees
from shardlang.cache.reads.stages import Stage
from shardlang.cache.trace_call import RankTrace
from shardlang.runtime.sharded import Sharded


def input_labels(
    function: Callable[..., Any], name: str, paths: Sequence[str], traces: Sequence[RankTrace | Stage]
) -> list[str]:
    """A distinct label for each input of the first trace, as far as all local ranks' `traces` have the same inputs.

    A trace lists the tensors from outside the function as it meets them, and ranks may meet them in different orders.
    So those are named by the variable or the parameter that holds them, and numbered only as a last resort.
    """
    first, labels = traces[0], [f"the argument {path} of {name}()" for path in paths]
    variables = _variables(function) if first.closed_over else {}
    counts, others = collections.Counter[str](), set(traces)
    for index, (tensor, owner) in enumerate(zip(first.closed_over, first.owners)):
        if any(index >= len(traced.closed_over) or traced.closed_over[index] is not tensor for traced in others):
            return labels
        value = first.graph.inputs[len(paths) + index]
        label = owner if owner.startswith("the ") else variables.get(id(tensor))
        if label is None:
            shape = "piece" if "V" in value.layout.kinds else f"{list(value.shape)} tensor"
            label = f"a {value.dtype} {shape} from outside {name}()"
        counts[label] += 1
        labels.append(label if counts[label] == 1 else f"{label} (number {counts[label]})")
    return [*labels, *first.taken.values()] if len(others) == 1 else labels


def _variables(function: Callable[..., Any]) -> dict[int, str]:
    """By `id`, a label for each tensor in the pytrees and modules that the function's free variables hold."""
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return {}
    held = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            held[name] = cell.cell_contents
    seen: set[int] = set()
    found = [(path, id(tensor)) for name in sorted(held) for path, tensor in _tensors(held[name], name, seen)]
    return {key: f"the tensor {path}" for path, key in sorted(found, reverse=True)}


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _tensors(node: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Sharded | torch.Tensor):
        yield path, node
    elif isinstance(node, torch.nn.Module):
        yield from ((f"{path}.{name}", tensor) for name, tensor in (*node.named_parameters(), *node.named_buffers()))
    elif id(node) not in seen and (level := trees.branch(node)):
        seen.add(id(node))
        for key, child in zip(level.keys, level.children):
            if isinstance(key, str | int):
                yield from _tensors(child, f"{path}[{key!r}]", seen)
