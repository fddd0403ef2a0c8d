"""What one op asks of the first rank: operations, memory traffic, launches and memory. It is the same on any device."""

from __future__ import annotations

import math
import weakref
from typing import Any

import attrs
import torch

from shardlang import compat, trees
from shardlang.graph import probing
from shardlang.graph.eager_ops import Route
from shardlang.graph.flops import has_formula, op_flops
from shardlang.graph.nodes import ATTENTION, Op, Ref
from shardlang.graph.per_rank import PerRank
from shardlang.planning.alias_analysis import alias_info, is_opaque, local_bytes
from shardlang.planning.peak_memory import Footprint

_MOST_REMEMBERED = 20_000
_LOOK_UPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss2d_forward"}
_LOOK_UPS |= {"nll_loss_backward", "nll_loss2d_backward", "zeros_like", "ones_like", "full_like", "new_zeros"}
"""Kernels that read few of their operands' elements, so that their time goes in writing the result."""
_ROUTE_LAUNCHES = 40
"""About how many ops it takes to count, sort and move the rows of `sl.route`, and to run its experts."""
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@attrs.frozen
class Kernels:
    """The kernels of an op's forward, or those of its backward."""

    flops: int = 0
    bytes: int = 0
    """Read and written."""
    launches: int = 1
    other_bytes: int = 0
    """Those of kernels between its products, which the products do not hide."""


@attrs.frozen(eq=False)
class OpCost:
    forward: Kernels
    backward: Kernels
    footprint: Footprint
    itemsize: int = 4
    """Of the factors of its products."""
    is_attention: bool = False


@attrs.frozen(eq=False, kw_only=True)
class Costed(Op):
    """An op that brings its own cost, because it stands for others and cannot run."""

    cost: OpCost


_of_node: weakref.WeakKeyDictionary[Op, OpCost] = weakref.WeakKeyDictionary()
_of_call: dict[Any, OpCost] = {}
"""By local shapes, so that layers share an entry, and so do meshes that give a rank the same work."""


def op_cost(op: Op) -> OpCost:
    if isinstance(op, Costed):
        return op.cost
    if (cost := _of_node.get(op)) is None:
        key = _key(op)
        if (cost := _of_call.get(key)) is None:
            if len(_of_call) >= _MOST_REMEMBERED:
                _of_call.clear()
            cost = _cost(op)
            # The user's own code may take arguments that cannot be hashed.
            _of_call.update({key: cost} if key else {})
        _of_node[op] = cost
    return cost


def is_users(op: Op) -> bool:
    """Whether the op runs code of the user's, which is never probed."""
    return is_opaque(op) and not (isinstance(op.target, compat.OpOverload) and op.target.namespace == "shardlang")


def _key(op: Op) -> Any:
    if is_users(op):
        return None
    values = (*op.inputs, *op.outputs)
    tensors = tuple([(v.layout.largest_shape(v.shape), v.dtype, v.requires_grad) for v in values])
    return op.target, _hashable(op.args), _hashable(op.kwargs), op.picks, tensors


def _hashable(args: Any) -> Any:
    if type(args) in (tuple, list):
        return tuple([_hashable(arg) for arg in args])
    return args.shape if isinstance(args, torch.Tensor) else args


def _cost(op: Op) -> OpCost:
    mesh = op.outputs[0].layout.mesh
    forward, backward = op_flops(op, dict.fromkeys(mesh.axes, 0))
    if has_formula(op):
        # Under a causal mask, the rank that holds the end of the sequence has the most to do.
        forward, backward = max((forward, backward), op_flops(op, mesh.coords(mesh.ranks - 1)))
    if not forward and not is_users(op) and (probed := _probe(op)):
        return probed
    operands, results = (sum(map(local_bytes, values)) for values in (op.inputs, op.outputs))
    gradients = [local_bytes(value) for value in op.inputs if value.requires_grad]
    factors = [value.dtype.itemsize for value in op.inputs if value.dtype.is_floating_point]
    cost = OpCost(
        Kernels(forward, operands + results),
        # Each product of backward takes a transposed view, which costs the host as much as a kernel does.
        Kernels(backward, operands + results + sum(gradients), 2 * len(gradients)),
        Footprint(alias_info(op)),
        min(factors[:2], default=4),
        op.name in ATTENTION,
    )
    return _with_routing(op, cost) if isinstance(op, Route) else cost


def _with_routing(op: Route, products: OpCost) -> OpCost:
    """Adds the copies of the rows, and the experts' elementwise ops, which go by what they save. The load is even."""
    first = dict.fromkeys(op.outputs[0].layout.mesh.axes, 0)
    count, x = op.even_rows(first), op.inputs[0]
    rows = count * math.prod(x.layout.largest_shape(x.shape)[1:]) * x.dtype.itemsize
    results = count * math.prod(op.row_shape(first)) * op.outputs[0].dtype.itemsize
    hidden = max(op.cost.saved_bytes * count // op.cost.rows - rows, 0)
    # Rows that travel are sorted by rank, and then by expert.
    copied = 2 * (2 if op.axes else 1) * (rows + results)
    # First the results' gradients are in flight. Then about half of the hidden tensors have one, once the results are
    # freed. Both come before the operands' gradients exist.
    gradients = sum(local_bytes(value) for value in op.inputs if value.requires_grad)
    return OpCost(
        attrs.evolve(products.forward, launches=_ROUTE_LAUNCHES, other_bytes=copied + 2 * hidden),
        attrs.evolve(products.backward, launches=_ROUTE_LAUNCHES, other_bytes=copied + 4 * hidden),
        Footprint(products.footprint.aliases, 0, max(max(results, hidden // 2 - results) - gradients, 0)),
        min([products.itemsize, *(dtype.itemsize for _, dtype in op.autocast)]),
    )


class _Traffic(compat.DispatchMode):
    """Adds up the kernels that run, and follows the bytes of the tensors that they make."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.moved = self.live = self.peak = 0
        self.storages: dict[Any, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **(kwargs or {}))
        name = compat.op_name(op)
        operands, results = (
            [x for x in trees.leaves(tree) if isinstance(x, torch.Tensor)] for tree in ((args, kwargs), returned)
        )
        made = [x for x in results if probing.aliased_input(x, operands) is None]
        self.launches += name != "detach"
        if (made or compat.schema(op).is_mutable) and name not in _ALLOCATIONS:
            read = {} if name in _LOOK_UPS else {id(x): x for x in operands}
            self.moved += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in (*read.values(), *results))
        for storage in (x.untyped_storage() for x in made):
            self.storages[weakref.ref(storage, self._freed)] = storage.nbytes()
            self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        return returned

    def _freed(self, storage: Any) -> None:
        self.live -= self.storages.pop(storage)

    def take(self) -> tuple[Kernels, int]:
        """The kernels since the last call, and the most bytes that have been live since then."""
        taken = Kernels(0, self.moved, max(self.launches, 1)), self.peak
        self.launches, self.moved, self.peak = 0, 0, self.live
        return taken


def _probe(op: Op) -> OpCost | None:
    """Runs both passes on meta tensors. None if the op does not run on those, as on an empty shard."""
    first = dict.fromkeys(op.outputs[0].layout.mesh.axes, 0)

    def example(arg: Any) -> Any:
        arg = arg.at(first) if isinstance(arg, PerRank) else arg
        if isinstance(arg, torch.Tensor):
            return arg.to(probing.META)
        return inputs[arg.index] if isinstance(arg, Ref) else arg

    aliases, traffic = alias_info(op), _Traffic()
    with probing.isolated():
        inputs = [
            probing.meta_tensor(v.layout.largest_shape(v.shape), v.dtype).requires_grad_(v.requires_grad)
            for v in op.inputs
        ]
        try:
            with traffic:
                returned = probing.call(op.target, op.args, dict(op.kwargs), example)
            held, (forward, forward_peak) = traffic.live, traffic.take()
            outputs = [returned] if op.picks is None else [returned[pick] for pick in op.picks]
            flowing = [x for x, value in zip(outputs, op.outputs) if x.requires_grad and value.requires_grad]
            given, wanted = list(map(torch.empty_like, flowing)), [x for x in inputs if x.requires_grad]
            with traffic:
                found = torch.autograd.grad(flowing, wanted, given, allow_unused=True) if flowing else ()
        except Exception:
            return None
    backward, backward_peak = traffic.take()
    gradients = sum(x.nbytes for x in found if x is not None)
    return OpCost(forward, backward, Footprint(aliases, forward_peak - held, max(backward_peak - held - gradients, 0)))
