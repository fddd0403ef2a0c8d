"""Traces a module with nothing split, and records which values are its weights and which ops its submodules run."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import trees
from shardlang.graph.eager_ops import Route
from shardlang.graph.flow import computed_from, readers
from shardlang.graph.nodes import Node, Value
from shardlang.modules.parallel import called_by_a_library
from shardlang.modules.parallelize import parallelize, plan
from shardlang.modules.patterns import called_submodules
from shardlang.modules.weights import attributes, tied
from shardlang.planner.abstract import Batch, arguments_of, meta_copy
from shardlang.planner.decompositions import decomposed
from shardlang.runtime.mesh import Mesh
from shardlang.tracing.builder import Trace, active
from shardlang.tracing.call_hook import unobserved
from shardlang.tracing.tracer import Tracer


@attrs.frozen(eq=False)
class SubmoduleCall:
    """One call of a submodule: its first tensor in, its first tensor out, and the values that it computes."""

    path: str
    entering: Value | None
    leaving: Value | None
    computes: frozenset[Value]


class ModuleGraph:
    """The ops of one call of a module, in order."""

    def __init__(
        self,
        nodes: Sequence[Node],
        arguments: Sequence[Value],
        names: Mapping[Value, Sequence[str]],
        parameters: Sequence[Value],
        calls: Sequence[SubmoduleCall],
        submodules: Sequence[str],
        routes: Sequence[Route],
    ) -> None:
        self.nodes, self.calls, self.submodules = nodes, calls, submodules
        self.routes = routes
        """The calls of `sl.route`. `nodes` has the ops of their experts in their place."""
        self.names = names
        """The names of each parameter and buffer. A tied one has several."""
        self.readers = readers(nodes)
        self.producers = {value: node for node in nodes for value in node.outputs}
        self.positions = {node: position for position, node in enumerate(nodes)}
        self.from_batch = computed_from(nodes, arguments)
        """The values that depend on the call's arguments."""
        self.from_parameters = computed_from(nodes, parameters)

    def is_weight(self, value: Value) -> bool:
        """Whether a value is a parameter, or is computed from parameters without the batch, as a transpose is."""
        return value in self.from_parameters and value not in self.from_batch


class _Recorder:
    """Hooks that note the submodules' calls. A function may be traced several times, and the last trace counts."""

    __slots__ = ("calls", "open", "trace")

    def __init__(self) -> None:
        self.trace: Trace | None = None
        self.open: list[tuple[Value | None, int]] = []
        self.calls: list[tuple[str, Value | None, Value | None, int, int]] = []

    def _position(self) -> int:
        if active.trace is not self.trace:
            self.trace, self.open, self.calls = active.trace, [], []
        return len(self.trace.nodes) if self.trace else 0

    def watch(self, path: str, submodule: nn.Module) -> None:
        submodule.register_forward_pre_hook(self.enter, with_kwargs=True)
        submodule.register_forward_hook(functools.partial(self.leave, path))

    @unobserved
    def enter(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        start = self._position()
        self.open.append((_first_value((args, kwargs)), start))

    @unobserved
    def leave(self, path: str, _: nn.Module, args: Any, result: Any) -> None:
        entering, start = self.open.pop()
        self.calls.append((path, entering, _first_value(result), start, self._position()))

    @unobserved
    def finish(self, result: Any) -> Any:
        self._position()
        return result


def _first_value(tree: Any) -> Value | None:
    first = next((leaf for leaf in trees.leaves(tree) if isinstance(leaf, torch.Tensor)), None)
    return first.value if isinstance(first, Tracer) else None


def trace_module(module: nn.Module, batch: Batch) -> ModuleGraph:
    """Traces a copy of the module in eval mode, in which no layer is dropped at random."""
    (args, kwargs), mesh, recorder = arguments_of(batch), Mesh.abstract({"whole": 1}), _Recorder()
    copied = parallelize(meta_copy(module).eval(), mesh=mesh)
    for path, submodule in list(copied.named_modules())[1:]:
        recorder.watch(path, submodule)
    with called_by_a_library(lambda result: result, last_step=recorder.finish):
        graph = plan(copied, *args, **kwargs)._checked
    trace = recorder.trace
    assert trace is not None
    count = len(trace.inputs) - len(trace.closed_over)
    values = dict(zip(trace.closed_over, trace.inputs[count:]))
    groups = {values[id(group[0].tensor)]: group for group in tied(attributes(copied))}
    calls = [
        SubmoduleCall(path, entering, leaving, frozenset(v for node in trace.nodes[start:stop] for v in node.outputs))
        for path, entering, leaving, start, stop in recorder.calls
    ]
    return ModuleGraph(
        decomposed(graph.nodes, mesh),
        trace.inputs[:count],
        {value: [attribute.name for attribute in group] for value, group in groups.items()},
        [value for value, group in groups.items() if not group[0].is_buffer],
        calls,
        called_submodules(copied),
        [node for node in graph.nodes if isinstance(node, Route)],
    )
