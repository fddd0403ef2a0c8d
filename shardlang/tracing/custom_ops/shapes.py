"""Converts between a custom op's global shapes and those on one rank, so that its kernel never runs on the former."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from shardlang.graph.nodes import map_args
from shardlang.language.layout import Layout, Shape
from shardlang.rules.factoring import Call, named
from shardlang.rules.registered import Pattern
from shardlang.rules.table import RULES, look_up
from shardlang.tracing.apply import operands_of
from shardlang.tracing.builder import Trace
from shardlang.tracing.custom_ops.calls import CustomOpCall, Output
from shardlang.tracing.inference.sharding_propagation import decide
from shardlang.tracing.strides import DimOrder


@attrs.frozen
class LocalShapes:
    """A call as the first rank makes it. That rank has the largest shards, and so never an empty one."""

    operands: Sequence[Shape]
    results: Sequence[tuple[Shape, Layout]] = ()
    """The global shape and the layout of each result. Only the sizes of the split dimensions are known."""

    @staticmethod
    def of(trace: Trace, custom: CustomOpCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LocalShapes:
        """`custom.returned` is None if the call could not be probed on meta tensors."""
        given, operands, _ = operands_of(trace, custom, args, kwargs)
        rule = look_up(RULES, custom.function)
        if not isinstance(rule, Pattern) or not operands:
            # Without a rule, every rank runs the kernel on gathered operands.
            return LocalShapes([operand.shape for operand in operands])
        if custom.returned is None:
            shapes = rule.expected_shapes(Call(custom, named(custom, args, kwargs), tuple(operands), (), given))
            outputs = [Output(s, (1,) * len(s), operands[0].dtype, False, None) for s in shapes]
            custom = attrs.evolve(custom, returned=tuple(outputs))
            given = attrs.evolve(given, target=custom.apply)
        decision = decide(custom, given, operands, trace.mesh)
        solution = (decision.by_rule or decision.gathered).solution
        return LocalShapes(
            [layout.largest_shape(operand.shape) for operand, layout in zip(operands, solution.operands)],
            [(result.shape, layout) for result, layout in zip(decision.call.results, solution.results)],
        )

    def made_global(self, trace: Trace, local: CustomOpCall) -> CustomOpCall:
        """The description of the whole call, given that of the first rank's."""
        results = iter(self.results)

        def whole(output: Any) -> Any:
            if not isinstance(output, Output):
                return output
            expected, layout = next(results, (None, None))
            if layout is None or expected is None or len(expected) != len(output.shape):
                # There is no rule, or it does not fit and will say so.
                return output
            shape = list(output.shape)
            for dim, size in enumerate(layout.largest_shape(expected)):
                if layout.splits[dim] and shape[dim] != size:
                    raise trace.error(
                        f"By its rule, {local.name} should return a size of {size} in dimension {dim} "
                        f"on the first rank, but it returns {shape[dim]}.",
                        'Dimensions of different sizes need different names; "_" is one that stays whole.',
                    )
                shape[dim] = expected[dim] if layout.splits[dim] else shape[dim]
            if tuple(shape) == output.shape:
                return output
            return attrs.evolve(
                output, shape=tuple(shape), stride=DimOrder.of(output.shape, output.stride).strides(shape)
            )

        return attrs.evolve(local, returned=map_args(whole, local.returned))
