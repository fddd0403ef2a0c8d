"""Runs an op that reads its operands' values, such as `nonzero` or `x[mask]`, on gathered copies of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardlang import compat, trees
from shardlang.api.values import as_sharded
from shardlang.eager.local import run_per_rank, wrap_pieces
from shardlang.errors import ShardTypeError
from shardlang.language.layout import Layout
from shardlang.runtime.random import default_generator
from shardlang.runtime.sharded import Sharded


def gathered(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], refusal: ShardTypeError) -> Any:
    """The op's results, which are whole, or pieces where an operand is. `refusal` is what tracing it raised."""
    operands = [x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    lead = next(x for x in operands if isinstance(x, Sharded))
    backend = lead.spec.backend
    varying = {axis for x in operands if isinstance(x, Sharded) for axis in x.spec.layout.axes("V")}

    def whole(x: torch.Tensor) -> Sharded:
        value = as_sharded(x, lead.mesh)
        # Where some operands are pieces, the gradient of a shared one is a sum over them.
        layout = Layout.whole(backend.shape, x.ndim).with_kind(varying, "R").with_kind(value.spec.layout.axes("V"), "V")
        return wrap_pieces(lead, layout, [shard.clone() for shard in value.in_layout(layout).shards])

    # Only tensors made outside inference mode count their writes.
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        copies = {id(x): whole(x) for x in operands}
    args, kwargs = trees.map_leaves(lambda x: copies[id(x)] if isinstance(x, torch.Tensor) else x, (args, kwargs))
    generator = default_generator(backend.device)
    state = generator.get_state()
    results = run_per_rank(function, args, kwargs, len(backend.ranks))
    if not torch.equal(state, generator.get_state()):
        # Replicas would have drawn different numbers.
        generator.set_state(state)
        raise refusal

    def pieces(shards: Any) -> Sharded:
        return wrap_pieces(lead, Layout.whole(backend.shape, shards[0].ndim).with_kind(varying, "V"), shards)

    columns = zip(*(flat for _, flat in results))

    def rebuilt(first: Any) -> Any:
        column = next(columns)
        if not isinstance(first, torch.Tensor):
            if varying and any(other != first for other in column):
                raise refusal
            return first
        for x in operands:
            if first is copies[id(x)].shards[0]:
                return x
            if compat.same_storage(first, copies[id(x)].shards[0]):
                # It would be a view of the copy, which a write could not get through.
                raise refusal
        return pieces(column)

    returned = trees.map_leaves(rebuilt, results[0][0])
    for x in {id(x): x for x in operands}.values():
        if compat.version(copies[id(x)].shards[0]):
            x.copy_(pieces(copies[id(x)].shards))
    return returned
