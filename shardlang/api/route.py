"""`route`, which runs each token through its chosen experts, and `grouped_matmul`, for writing those experts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor

from shardlang.api.eager_bodies import EagerBody
from shardlang.api.shard_fn import ShardFn, shard_fn
from shardlang.communication.routing import gated_sum, out_of_range
from shardlang.errors import public, refuse
from shardlang.rules import grouped_matmul as kernels
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.builder import active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.closures import Closure
from shardlang.tracing.eager_ops import trace_route


@public
def route(fn: Callable[..., Any], x: Any, choices: Any, *weights: Any, gates: Any = None) -> Any:
    """Runs each token through its experts, and returns `[tokens, k, ...]`. No token is dropped or padded.

    It calls `fn(rows, counts, *weights)`. `rows` has a copy of a token for each of its choices, sorted by expert, and
    `counts` says how many each expert has. On a mesh, `fn` gets one rank's experts and some of their rows. So it must
    compute each row's result from that row and its expert's weights alone.

    Args:
        x: The tokens, of shape `[tokens, ...]`.
        choices: Each token's experts, as integers of shape `[tokens, k]`.
        weights: One or more tensors of shape `[experts, ...]`.
        gates: Floats of shape `[tokens, k]`. The result is then the weighted sum over `k`, of shape `[tokens, ...]`.
    """
    tokens = [x, choices] if gates is None else [x, choices, gates]
    if not callable(fn) or not weights or not all(isinstance(t, torch.Tensor) for t in (*tokens, *weights)):
        raise refuse("sl.route takes a function, tokens, their choices, and one or more weights, all tensors.")
    if active.trace is not None:
        return _traced(fn, tokens, weights)
    if any(isinstance(tensor, Sharded | DTensor) for tensor in (*tokens, *weights)):
        return _on_mesh(fn, x, choices, weights, gates)
    _check_shapes(tokens, weights)
    keys, experts = choices.reshape(-1), len(weights[0])
    if ((keys < 0) | (keys >= experts)).any():
        raise out_of_range(experts)
    order = keys.argsort(stable=True)
    rows = fn(x[order // max(choices.shape[1], 1)], keys.bincount(minlength=experts), *weights)
    if not isinstance(rows, torch.Tensor) or rows.shape[:1] != keys.shape:
        raise refuse(f"The function of sl.route must return one tensor, with a row for each of its {len(keys)} rows.")
    results = rows[order.argsort()].unflatten(0, choices.shape)
    return results if gates is None else gated_sum(results, gates)


def _route(fn: Callable[..., Any], x: Any, choices: Any, weights: Sequence[Any], gates: Any) -> Any:
    return route(fn, x, choices, *weights, gates=gates)


_route.__name__ = "route"
_on_mesh = ShardFn(shard_fn(_route)._body, warns=False)


def _check_shapes(tokens: Sequence[Any], weights: Sequence[Any]) -> None:
    x, choices, *gates = tokens
    if choices.dtype not in (torch.int64, torch.int32) or choices.ndim != 2 or x.shape[:1] != choices.shape[:1]:
        got = f"x of shape {list(x.shape)}, and {choices.dtype} choices of shape {list(choices.shape)}"
        raise refuse(f"sl.route got {got}.", "x is [tokens, ...], and choices are integers of shape [tokens, k].")
    if gates and (gates[0].shape != choices.shape or not gates[0].is_floating_point()):
        got = f"{gates[0].dtype} of shape {list(gates[0].shape)}"
        raise refuse(f"The gates of sl.route must be floats of shape {list(choices.shape)}, but are {got}.")
    if not all(weight.ndim and len(weight) == len(weights[0]) > 0 for weight in weights):
        what = f"The weights of sl.route have shapes {[list(weight.shape) for weight in weights]}."
        raise refuse(what, "Each is [experts, ...], with the same number of experts. Close over one that they share.")


@attrs.frozen(eq=False)
class _Experts:
    """The target of a `Route`."""

    body: EagerBody

    def __call__(self, *tensors: torch.Tensor) -> Any:
        given = len(tensors) - len(self.body.captured)
        return self.body.call(tensors[:given], {}, tensors[given:])


@unobserved
def _traced(fn: Callable[..., Any], tokens: Sequence[Any], weights: Sequence[Any]) -> Any:
    trace = active.trace
    assert trace is not None
    _check_shapes(tokens, weights)
    closure = Closure(fn, bool(trace.sizes.symbols))
    body = functools.partial(EagerBody, "route", trace.mesh, closure)
    return trace_route(trace, closure, lambda captured: _Experts(body(captured)), tokens, weights)


@public
def grouped_matmul(rows: Any, counts: Any, matrices: Any) -> Any:
    """Multiplies the first `counts[0]` of `rows` by `matrices[0]`, the next `counts[1]` by `matrices[1]`, and so on.

    `rows` is `[sum(counts), n]` and `matrices` is `[experts, n, m]`. It uses `F.grouped_mm` where that kernel takes the
    operands. Unlike the kernel, it works for every dtype and width, and follows autocast.
    """
    tensors = rows, counts, matrices
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise refuse("sl.grouped_matmul takes three tensors: rows, counts and matrices.")
    if [t.ndim for t in tensors] != [2, 1, 3] or matrices.shape[:2] != (len(counts), rows.shape[1]):
        what = f"sl.grouped_matmul got shapes {[list(tensor.shape) for tensor in tensors]}."
        raise refuse(what, "It takes rows [rows, n], counts [experts] and matrices [experts, n, m].")
    if not rows.is_meta and torch.is_autocast_enabled(kind := rows.device.type):
        dtype = torch.get_autocast_dtype(kind)
        rows, matrices = (t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t for t in (rows, matrices))
    is_plain = active.trace is None and not any(isinstance(tensor, Sharded | DTensor) for tensor in tensors)
    return (kernels.grouped_product if is_plain else kernels.grouped_matmul)(rows, counts, matrices)
