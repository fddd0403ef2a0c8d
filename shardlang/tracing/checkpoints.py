"""Records activation checkpoints, and asks the policy of a selective one which of its nodes to keep."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from shardlang import compat
from shardlang.errors import refuse
from shardlang.graph import probing
from shardlang.graph.eager_ops import Route
from shardlang.graph.nodes import ATTENTION, Node, Op, Ref, Reshard, Value
from shardlang.graph.per_rank import PerRank
from shardlang.language.sizes import hinted
from shardlang.planning.alias_analysis import CONTRACTIONS, is_opaque, is_view
from shardlang.tracing.builder import Trace
from shardlang.tracing.call_hook import unobserved

Policy = Callable[..., Any]
"""As `create_selective_checkpoint_contexts` takes it: `policy(context, op, *args, **kwargs)`."""
Keeps = Callable[[Node], bool]
"""Says whether a node's results are kept from forward."""

_EXPENSIVE = {*ATTENTION, *"conv1d conv2d conv3d convolution einsum baddbmm _grouped_mm _scaled_mm route".split()}  # noqa: SIM905


@contextlib.contextmanager
def checkpoint_region(trace: Trace, keeps: Keeps | None = None) -> Iterator[None]:
    """The nodes traced within this are one checkpoint. A checkpoint within a checkpoint is part of the outer one."""
    outer = trace.region, trace.keeps
    if not trace.region:
        trace.region, trace.keeps = len(trace.nodes) + 1, keeps if torch.is_grad_enabled() else None
    try:
        yield
    finally:
        trace.region, trace.keeps = outer


def keeps_expensive(node: Node) -> bool:
    """The "selective" policy: collectives, matrix products, convolutions and attention run only once."""
    return not isinstance(node, Op) or node.target in CONTRACTIONS or node.name in _EXPENSIVE


def keeps_by(policy: Policy) -> Keeps:
    """Keeps an op if `policy` saves any of the kernels that it runs, and a collective unless it must be recomputed."""

    def ask(op: Any, args: Any, kwargs: Any, result: Any) -> CheckpointPolicy:
        with compat.plain_eager():
            answer = policy(compat.policy_context(result), op, *args, **kwargs)
        if isinstance(answer, bool):
            return CheckpointPolicy.MUST_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE
        if not isinstance(answer, CheckpointPolicy):
            what = f"A checkpoint's policy must return a CheckpointPolicy, but returns a {type(answer).__name__}."
            raise refuse(what, "It is called as policy(context, op, *args, **kwargs).")
        return answer

    @unobserved
    def keeps(node: Node) -> bool:
        if isinstance(node, Op):
            calls = _expert_kernels(hinted(node.outputs[0])) if isinstance(node, Route) else _kernels(hinted(node))
            answers = {ask(*call) for call in calls}
            return not answers.isdisjoint((CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE))
        if not isinstance(node, Reshard) or not node.transfer.communicates:
            return True
        with compat.plain_eager():
            x = probing.meta_tensor(hinted(node.inputs[0].shape), node.inputs[0].dtype)
        op = compat.functional_collective(node.transfer.action)
        return ask(op, (x,), {}, x) is not CheckpointPolicy.MUST_RECOMPUTE

    return keeps


class _Kernels(compat.DispatchMode):
    """Lists ops as a policy sees them on one device, where `linear` has become `t` and `addmm`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.aten.detach.default:
            self.calls.append((op, args, kwargs or {}, result))
        return result


def _expert_kernels(result: Value) -> list[tuple[Any, Any, Any, Any]]:
    """A policy is asked about `sl.route` as about a matrix product, which is what its experts mostly are."""
    with compat.plain_eager():
        matrix = probing.meta_tensor((result.shape[-1],) * 2, result.dtype)
    return [(torch.ops.aten.mm.default, (matrix, matrix), {}, matrix)]


def _kernels(node: Op) -> list[tuple[Any, Any, Any, Any]]:
    """The op, the arguments and the result of each kernel that a node runs, on meta tensors of the global shapes."""
    is_function = is_opaque(node) and not isinstance(node.target, compat.OpOverload) and node.name not in ATTENTION
    if not node.inputs or is_view(node) or is_function:
        return []
    first = dict.fromkeys(node.outputs[0].layout.mesh.axes, 0)

    def example(arg: Any) -> Any:
        arg = arg.at(first) if isinstance(arg, PerRank) else arg
        if isinstance(arg, torch.Tensor):
            return arg.to(probing.META)
        return inputs[arg.index] if isinstance(arg, Ref) else arg

    with probing.isolated():
        inputs = [probing.meta_tensor(v.shape, v.dtype).requires_grad_(v.requires_grad) for v in node.inputs]
        if node.name in ATTENTION:
            # The meta device would run it as matrix products, and which fused kernel runs is known only later.
            result = probing.meta_tensor(node.outputs[0].shape, node.outputs[0].dtype)
            return [(op, inputs, {}, result) for op in compat.attention_kernels(node.name, node.outputs[0].device)]
        # An op that is told a rank's own sizes may fail on the global shapes. It is then recomputed.
        with contextlib.suppress(Exception), _Kernels() as kernels:
            probing.call(node.target, node.args, dict(node.kwargs), example)
    return kernels.calls
