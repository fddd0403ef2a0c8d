"""The pass that computes the gradients of tensor-parallel weights while the gradients of activations travel.

The rest of backward waits for a linear layer's input gradient, but not for its weight gradient. So the second product
is postponed until the next collective has been launched, and hides it. Backward runs the nodes in reverse, so this
pass puts a `WeightGradient` node just after that collective's step, and `overlap` then splits the step around it.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.graph.flow import gradient_sources, ragged_axes
from shardlang.graph.linears import DeferredLinear, WeightGradient, is_split_on, linear_operands
from shardlang.graph.nodes import Bucket, Graph, Node, Op, Reshard, Value
from shardlang.graph.regions import Entry, Region, with_entries, with_regions
from shardlang.passes.overlap import start_and_finish
from shardlang.passes.rewriting import op_on, reading
from shardlang.planning.alias_analysis import aten, escaping, is_opaque
from shardlang.planning.ordering import axes_used, stored_values

SMALLEST_WEIGHT = 2**17
"""The elements of a rank's shard below which the extra autograd nodes cost more than they can hide.

The number of tokens plays no part, so a layer runs alike at every batch size.
"""
_MOST_LAYERS = 4
"""How many layers' gradients one collective postpones. Each keeps two activations alive until it is computed."""


def defer_weight_gradients(graph: Graph) -> Graph:
    """Postpones the weight gradient of each tensor-parallel linear layer into the next collective of backward."""
    if not graph.tuning.overlap:
        return graph
    sources = gradient_sources(graph)
    smallest = SMALLEST_WEIGHT if graph.tuning.overlap_chunks == 1 else 1
    layers = {
        node: weight
        for node in graph.nodes
        if (operands := linear_operands(node)) and sources[node.outputs[0]]
        for weight in [node.inputs[operands[1]]]
        if weight.requires_grad and "S" in weight.layout.kinds and _elements(weight) >= smallest
    }
    if not layers:
        return graph
    stored = stored_values(graph)
    info = _GraphInfo(
        {node: weight for node, weight in layers.items() if weight in stored},
        stored,
        sources,
        ragged_axes(graph),
        _input_activations(graph, layers, stored) - escaping(graph),
    )
    entries = [
        attrs.evolve(entry, nodes=tuple(_deferred(entry.nodes, info))) if isinstance(entry, Region) else entry  # type: ignore[arg-type]
        for entry in with_regions(graph)
    ]
    return with_entries(graph, _deferred(entries, info))


@attrs.frozen
class _GraphInfo:
    """Analyses of the whole graph, which the top level and all checkpoints share."""

    weights: dict[Any, Value]
    """The weight of each linear layer that could be deferred."""
    stored: set[Value]
    sources: dict[Value, int]
    ragged: set[str]
    input_activations: set[Value]


def _elements(weight: Value) -> int:
    return math.prod(weight.layout.largest_shape(weight.shape))


def _input_activations(graph: Graph, layers: dict[Node, Value], stored: set[Value]) -> set[Value]:
    """The `stored_values` that are no weights, because they lead to the rows that a linear layer multiplies."""
    found = {
        value for node, weight in layers.items() for value in node.inputs if value is not weight and value.shape[1:]
    }
    found &= stored
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _sends_activation_gradient(entry: Entry, info: _GraphInfo) -> bool:
    """Whether backward runs a collective on an activation here, among ranks that all have this same graph."""
    if not isinstance(entry, Reshard) or not entry.transfer.dual.communicates:
        return False
    (value,) = entry.outputs
    is_activation = value not in info.stored or value in info.input_activations
    # A statistic of each row, such as a norm's, is too small to need hiding.
    is_large = len(value.shape) > 1 and value.shape[-1] > 1
    return bool(info.sources[value]) and is_activation and is_large and info.ragged.isdisjoint(entry.transfer.group)


def _deferred(entries: Sequence[Entry], info: _GraphInfo) -> list[Entry]:
    """Rewrites one sequence of entries: the graph's top level, or the inside of one checkpoint."""
    hosts = _hosts(entries, info)
    hosted: dict[int, list[Entry]] = collections.defaultdict(list)
    for layer, step in hosts.items():
        hosted[step].append(entries[layer])
    made = {value: index for index, entry in enumerate(entries) for value in entry.outputs}
    uses = collections.Counter(info.weights[entry] for entry in entries if entry in info.weights)
    latest: dict[tuple[Value, int], Value] = {}
    replaced: dict[Entry, Entry] = {}

    def weight_gradient(layer: Any) -> WeightGradient:
        # The uses of one weight, such as a layer's chunks, form a chain along which its gradient is summed in place.
        weight = info.weights[layer]
        key = weight, info.sources[layer.outputs[0]]
        alias = op_on(latest.get(key, weight), layer.source, aten.alias.default)
        latest[key] = alias.outputs[0]
        replaced[layer] = DeferredLinear(**_fields(reading(layer, {weight: latest[key]})))
        return WeightGradient(**_fields(alias) | {"region": layer.region})

    result: dict[Entry, None] = {}
    for index, entry in enumerate(entries):
        if index in hosted:
            assert isinstance(entry, Reshard)
            # `overlap` would take the step of an argument for a weight's, and leave it whole.
            first, *last = start_and_finish(entry) if entry.outputs[0] in info.stored else (entry,)
            needed = max(made.get(info.weights[layer], 0) for layer in hosted[index])
            early = _weight_entries(entries[index + 1 : needed + 1], entry, info)
            result |= dict.fromkeys([first, *early, *map(weight_gradient, hosted[index]), *last])
            continue
        if entry not in replaced and entry in info.weights and uses[info.weights[entry]] > 1:
            result[weight_gradient(entry)] = None
        result.setdefault(replaced.get(entry, entry))
    return list(result)


def _fields(op: Op) -> dict[str, Any]:
    return attrs.asdict(op, recurse=False)


def _weight_entries(entries: Sequence[Entry], step: Entry, info: _GraphInfo) -> list[Entry]:
    """Those of `entries` that prepare weights, and so can run as early as `step`."""
    found, late = [], set(step.outputs)
    for entry in entries:
        prepares = isinstance(entry, Op | Reshard | Bucket) and info.stored.issuperset(entry.outputs)
        if prepares and late.isdisjoint(entry.inputs) and not _sends_activation_gradient(entry, info):
            found.append(entry)
        else:
            late.update(entry.outputs)
    return found


def _hosts(entries: Sequence[Entry], info: _GraphInfo) -> dict[int, int]:
    """Maps the index of each layer to defer to the index of the step whose backward it is to hide."""
    hosts: dict[int, int] = {}
    steps: list[int] = []
    layers: list[int] = []

    def share() -> None:
        # Steps with no layer between them, like sequence parallelism's scatter and gather, share those that follow.
        sizes = [_elements(info.weights[entries[layer]]) for layer in layers]
        for layer, size, end in zip(layers, sizes, itertools.accumulate(sizes)):
            fair = (2 * end - size) * len(steps) // (2 * sum(sizes))
            if reachable := [step for step in steps[fair:] if _can_move(entries, layer, step, info)]:
                hosts[layer] = reachable[0]
        steps.clear()
        layers.clear()

    for index, entry in enumerate(entries):
        if _sends_activation_gradient(entry, info):
            assert isinstance(entry, Reshard)
            if layers or (steps and axes_used(entries[steps[0]]) != axes_used(entry)):
                share()
            steps.append(index)
        elif isinstance(entry, Region) or (isinstance(entry, Op) and any(entry.reaches) and is_opaque(entry)):
            # The backward of a user's kernel may write into a gradient that a postponed product has yet to read.
            share()
        elif steps and entry in info.weights and is_split_on(info.weights[entry], axes_used(entries[steps[0]])):
            layers += [index] * (len(layers) < _MOST_LAYERS)
    share()
    return hosts


def _can_move(entries: Sequence[Entry], layer: int, step: int, info: _GraphInfo) -> bool:
    """Whether the layer's weight can be ready at the step."""
    weight = info.weights[entries[layer]]
    made = next((index for index in range(step, layer) if weight in entries[index].outputs), None)
    if made is None:
        return True
    between = entries[step + 1 : made + 1]
    early = _weight_entries(between, entries[step], info)
    if entries[made] not in early:
        return False
    if not info.ragged:
        return True
    # Ranks with ragged pieces must keep their collectives in the traced order. And there `regather` frees a weight only
    # if its readers come before the all-gathers that follow.
    passed: list[Entry] = []
    for entry in between:
        if entry not in early:
            passed.append(entry)
        elif axes_used(entry):
            gathers = isinstance(entry, Reshard | Bucket) and entry.parts[0].transfer.action == "all_gather"
            for other in passed:
                if axes_used(other) & info.ragged or (gathers and not info.stored.isdisjoint(other.inputs)):
                    return False
    return True
