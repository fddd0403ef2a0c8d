"""Checks that the function of `sl.route` computes each result from its own row and its expert's weights alone.

A rank's counts differ from one device's, and it numbers its experts from 0. So values derived from those may index rows
and weights, but may not enter a result by arithmetic. A graph does not show where a Python number came from, so such
numbers are found by comparing two traces that have different counts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardlang import compat
from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.nodes import ATTENTION, Node, Op, Ref, Value, map_args
from shardlang.language.sizes import hinted
from shardlang.planning.alias_analysis import is_opaque, is_view
from shardlang.rules.factoring import Args, Local, Operand, dims_of, named
from shardlang.tracing.expert_function import ExpertTrace
from shardlang.tracing.inference.sharding_propagation import decide

_SLICES = {"select", "slice", "narrow", "unbind", "split", "split_with_sizes", "tensor_split", "chunk"}
_GATHERS = {"index", "index_select", "gather", "take_along_dim", "embedding", "repeat_interleave"}
_JOINS = {"cat", "concat", "concatenate", "stack", "vstack", "pad_sequence"}
_WRITES = ("index_put", "index_add", "index_copy", "scatter")
_GROUPED = {"grouped_matmul", "_grouped_mm", "_scaled_grouped_mm"}
_SCALARS = {"number", "Optional[number]", "Tensor", "Optional[Tensor]"}
"""The types in a schema at which an integer is an operand, and not a size or a dimension."""
_CPU = torch.device("cpu")

_OWN_ROW = "A rank has only some of the rows, so each result must follow from its own row."
_OWN_COUNTS = (
    "A rank has its own counts, and numbers its experts and its rows from 0. Pass what differs between experts as a "
    "weight, and apply what depends on the counts before or after sl.route."
)


def check_independence(traces: Sequence[ExpertTrace], splits_experts: bool) -> None:
    """Raises if a result depends on other rows, other experts or the counts.

    The last two traces must be on whole weights, with different counts, and with different numbers of experts if
    `splits_experts`.
    """
    with compat.plain_eager():
        first, second = (_Analysis(traced, splits_experts) for traced in traces[-2:])
    for own, other in ((second, first), (first, second)):
        for number, node in own.numbers.items():
            if number not in other.numbers:
                raise _depends(node, "a number that depends on its expert's number, or on the number of rows")
    if any(traced.interface() != traces[0].interface() for traced in traces):
        raise depends_on_counts()


def depends_on_counts(detail: str = "") -> ShardTypeError:
    what = "What the function of sl.route does to a row depends on its expert's number, or on the number of rows."
    return refuse(f"{what}\n{detail}".rstrip(), _OWN_COUNTS)


def _depends(node: Node, cause: str) -> ShardTypeError:
    return refuse(f"The function of sl.route computes with {cause}.", _OWN_COUNTS, node.source)


class _Analysis:
    """Analyses one trace. It raises for faults that it shows, and collects `numbers` to compare with another."""

    def __init__(self, traced: ExpertTrace, splits_experts: bool) -> None:
        self.traced, self.splits_experts, self.experts = traced, splits_experts, len(traced.counts)
        self.graph, self.counts = hinted((traced.graph, traced.counts_value))
        self.owners = torch.repeat_interleave(torch.tensor(traced.counts, device="cpu"))
        self.constants: dict[Value, Node] = {}
        """The values that depend only on shapes and counts, each with the node that computes it."""
        self.from_rows = {self.graph.inputs[0]}
        self.stacked = set(self.graph.inputs[1 : 1 + traced.weights] if splits_experts else ())
        """The values that have a dimension of experts, as the weights do."""
        self.uses: dict[Value, Node] = dict(zip(self.graph.outputs, self.graph.nodes[-1:]))
        """The values that reach the result other than as an index. A constant maps to the node where it meets data."""
        self.numbers: dict[Any, Node] = {}
        self.expert_of: dict[Value, int] = {}
        """The expert of each value that belongs to just one: a slice of rows or weights, a mask, or their results."""
        self.contents = functools.cache(self._contents)
        for node in self.graph.nodes:
            self._classify(node)
        self.mistakes: list[ShardTypeError] = []
        live = [node for node in reversed(self.graph.nodes) if self._follow(node)][::-1]
        if self.mistakes:
            # The last that was found is the earliest in the function.
            raise self.mistakes[-1]
        for node in live:
            if isinstance(node, Op):
                self._check_mixing(node)
                self.numbers.update(dict.fromkeys(self._numbers(node), self._use(node)))
        if splits_experts:
            self._compare_experts(live)

    def _row_dims(self, value: Value) -> list[int]:
        return self.traced.row_dims(value)

    def _expert_dims(self, value: Value) -> list[int]:
        return [dim for dim, n in enumerate(value.shape) if n and n % self.experts == 0]

    def _has_rows(self, value: Value) -> bool:
        return value in self.from_rows or bool(self._row_dims(value))

    def _classify(self, node: Node) -> None:
        inputs = _read_by(node)
        is_known = not isinstance(node, Op) or not (node.random or is_opaque(node))
        if is_known and all(value in self.constants for value in inputs):
            self.constants.update(dict.fromkeys(node.outputs, node))
        if not self.from_rows.isdisjoint(inputs):
            self.from_rows.update(node.outputs)
        elif not self.stacked.isdisjoint(inputs):
            self.stacked.update(v for v in node.outputs if self._expert_dims(v) and not self._row_dims(v))

    def _contents(self, value: Value) -> torch.Tensor:
        """Evaluates a constant on the CPU."""
        node = self.constants.get(value)
        if node is None:
            return torch.empty((), dtype=value.dtype, device="cpu").expand(value.shape)
        inputs = [self.contents(operand) for operand in node.inputs]
        return _run(node, inputs)[node.outputs.index(value)] if isinstance(node, Op) else inputs[0]

    def _by_row(self, value: Value) -> torch.Tensor | None:
        """A constant as `[rows, columns]`, without its broadcast dimensions, if it could be an index or a mask."""
        rows = len(self.owners)
        if value not in self.constants or rows not in value.shape:
            return None
        if value.dtype.is_floating_point and torch.Size(value.shape).numel() > rows * self.experts:
            return None
        tensor = self.contents(value).movedim(value.shape.index(rows), 0)
        tensor = tensor[(slice(None), *(slice(None if stride else 1) for stride in tensor.stride()[1:]))]
        return tensor.reshape(rows, -1) if tensor.numel() else None

    def _is_owners(self, value: Value) -> bool:
        """Whether the value is a constant that holds the index of each row's expert."""
        table = self._by_row(value)
        return table is not None and self.experts > 1 and bool((table == self.owners[:, None]).all())

    def _is_mask(self, value: Value) -> bool:
        """Whether the value is a mask of one expert's rows, its complement, or a one-hot code of each row's expert."""
        table = self._by_row(value)
        if table is None or table.shape[1] not in (1, self.experts) or table.is_complex():
            return False
        if table.shape[1] > 1:
            return bool((table == (self.owners[:, None] == torch.arange(self.experts, device="cpu"))).all())
        for marked in (table[:, 0].double(), 1 - table[:, 0].double()):
            expert = int(self.owners[marked.argmax()])
            if (marked == (self.owners == expert)).all():
                self.expert_of[value] = expert
                return True
        return False

    def _only_chooses(self, node: Node, value: Value) -> bool:
        """Whether an operand is a constant that the op uses to tell which rows go with which weights."""
        if not isinstance(node, Op) or value not in self.constants or value.dtype.is_floating_point:
            return False
        if node.name in _GROUPED or is_opaque(node):
            return True
        base = node.inputs[0]
        if value is base or not (node.name in _GATHERS or _writes(node)):
            return False
        if any(self._has_rows(operand) for operand in (base, *(v for v in node.inputs if v not in self.constants))):
            return not _writes(node) or value is not node.inputs[-1] or len(node.inputs) == 2
        if node.name == "repeat_interleave":
            is_counts = tuple(self.contents(value).flatten().tolist()) == tuple(self.traced.counts)
            return is_counts and (base in self.stacked or not self.splits_experts)
        if base not in self.stacked:
            return False
        if self._row_dims(value):
            return self._is_owners(value)
        index = self.contents(value).flatten().tolist()
        if len(index) == 1 and node.outputs[0] not in self.stacked:
            self.expert_of[node.outputs[0]] = index[0] % self.experts
            return True
        return index == list(range(self.experts))

    def _use(self, node: Node) -> Node:
        first = next(value for value in node.outputs if value in self.uses)
        return self.uses[first] if first in self.constants else node

    def _follow(self, node: Node) -> bool:
        """One step of a backward walk: marks the operands that reach the result, and returns whether the node does."""
        used = [value for value in node.outputs if value in self.uses]
        for value in [value for value in used if value in self.constants]:
            if self._is_mask(value) or (self._is_owners(value) and not self.splits_experts):
                used.remove(value)
            elif cause := self._cause(value):
                used.remove(value)
                self.mistakes.append(_depends(self.uses[value], cause))
        for value in _read_by(node) if used else ():
            if not self._only_chooses(node, value):
                self.uses.setdefault(value, self._use(node))
        return bool(used)

    def _cause(self, value: Value) -> str:
        """Why a constant differs between a rank and one device, or "" if the constant itself shows no difference."""
        if value is self.counts:
            return "the values of its counts"
        if self._is_owners(value):
            return "its expert's number"
        node = self.constants[value]
        if node.inputs or (table := self._by_row(value)) is None or not (changes := table[1:] != table[:-1]).any():
            return ""
        if changes[self.owners.diff() == 0].any():
            return "the position of a row"
        return "the values of its counts, or its expert's number" * self.splits_experts

    def _numbers(self, op: Op) -> Iterator[Any]:
        """The numbers that the op computes with, and where it slices a tensor that has neither rows nor experts."""
        if op.name == "tensor":
            yield op.name, frozenset(map(repr, set(op.args[0].flatten().tolist())))
        slices = op.name in _SLICES and not self._has_rows(op.inputs[0]) and not self._parts(op)
        if slices:
            yield op.name, *(index for index, value in enumerate(op.outputs) if value in self.uses)
        kinds = {}
        if isinstance(op.target, compat.OpOverload):
            kinds = {parameter.name: str(parameter.type) for parameter in compat.schema(op.target).arguments}
        for name, arg in vars(_arguments(op)).items():
            is_operand = type(arg) in (int, bool) and (slices or not op.inputs or kinds.get(name) in _SCALARS)
            # Python's `sum` starts from 0, and a loop then treats its first expert differently.
            if (
                (is_operand or type(arg) in (float, complex))
                and arg != 0
                and (op.name, name, arg) != ("add", "alpha", 1)
            ):
                yield op.name, name, repr(arg)

    def _parts(self, op: Op) -> list[set[int]]:
        """If the op slices the rows or the stacked weights: the experts in each output."""
        if op.name not in _SLICES or not isinstance(op.target, compat.OpOverload):
            return []
        whole, dim = op.inputs[0], _arguments(op).dim % len(op.inputs[0].shape)
        if whole in self.stacked and dim in self._expert_dims(whole):
            owners = torch.arange(self.experts, device="cpu").repeat_interleave(whole.shape[dim] // self.experts)
        elif whole.shape[dim] == len(self.owners):
            owners = self.owners
        else:
            return []
        parts = _run(op, [owners.view(*[1] * dim, -1, *[1] * (len(whole.shape) - dim - 1))])
        return [set(part.unique().tolist()) for part in parts]

    def _check_mixing(self, op: Op) -> None:
        inputs, result = [value for value in _read_by(op) if not self._only_chooses(op, value)], op.outputs[0]
        rows, kept = [(value, dim) for value in inputs for dim in self._row_dims(value)], len(self._row_dims(result))
        pads = op.name in ("pad", "constant_pad_nd") and vars(_arguments(op)).get("mode", "constant") == "constant"
        mixes = rows and not (is_view(op) or pads) and (kept != 1 or any(_works_along(op, *each) for each in rows))
        broadcasts = op.name.startswith("expand") or torch.Tag.pointwise in getattr(op.target, "tags", ())
        if mixes or (broadcasts and kept and any(v in self.from_rows and not self._row_dims(v) for v in inputs)):
            raise refuse(f"The function of sl.route combines different rows in {op.name}.", _OWN_ROW, op.source)
        # A sum over the experts is each row's own term, if a one-hot mask is among the factors.
        if result in self.expert_of or self._parts(op) or any(self.experts in value.shape for value, _ in rows):
            return
        for value in self.stacked.intersection(inputs):
            if _works_along(op, value, self._expert_dims(value)[0]) or not (
                result in self.stacked or self._has_rows(result)
            ):
                what = f"The function of sl.route combines the weights of different experts in {op.name}."
                raise refuse(what, "A rank has only some of the experts, so do that before sl.route.", op.source)

    def _compare_experts(self, live: Sequence[Node]) -> None:
        """Where the function takes its experts one by one, it must do the same for each."""
        steps: list[dict[Any, Node]] = [{} for _ in range(self.experts)]
        # `origins` has the numbers and outside tensors behind each value that has neither rows nor experts.
        given = {
            *self.graph.inputs[: 1 + self.traced.weights],
            *(value for n in self.graph.nodes for value in n.outputs),
        }
        origins = {value: frozenset[Any]([value]) for value in self.uses if value not in given}
        for node in live:
            numbers = self._numbers(node) if isinstance(node, Op) else ()
            origin = frozenset(numbers).union(*(origins.get(value, ()) for value in _read_by(node)))
            experts = {self.expert_of[value] for value in _read_by(node) if value in self.expert_of}
            if isinstance(node, Op) and (parts := self._parts(node)):
                self.expert_of.update({value: min(part) for value, part in zip(node.outputs, parts) if len(part) == 1})
                continue
            if isinstance(node, Op) and (origin or not is_view(node)):
                for expert in experts:
                    steps[expert].setdefault((node.name, origin), node)
            if len(experts) == 1 and not _writes(node):
                self.expert_of.update(dict.fromkeys(node.outputs, min(experts)))
            elif not experts:
                origins.update({v: origin for v in node.outputs if v not in self.from_rows and v not in self.stacked})
        shared = set(steps[0]).intersection(*steps)
        if odd := next((node for own in steps for step, node in own.items() if step not in shared), None):
            raise _depends(odd, "its expert's number or count: it does this for some experts and not for others")


def _read_by(node: Node) -> Sequence[Value]:
    """The operands whose values a node reads, which leaves out one that gives only a shape, a dtype or a device."""
    name = node.name if isinstance(node, Op) else ""
    if name.startswith("new_") or name.endswith("_like"):
        return ()
    return node.inputs[:1] if name.endswith("_as") else node.inputs


def _writes(node: Node) -> bool:
    return isinstance(node, Op) and any(word in node.name for word in _WRITES)


def _arguments(op: Op) -> Args:
    return named(op.target, op.args, dict(op.kwargs))


def _works_along(op: Op, value: Value, dim: int) -> bool:
    """Whether the op mixes elements along `dim` of the operand `value`, judged by its sharding rule."""
    if op.name in ("tril", "triu", *ATTENTION):
        # These rules allow such splits only by telling each shard its offset, so the result depends on position.
        return dim >= len(value.shape) - 2
    moves = is_view(op) or _writes(op) or op.name in _GATHERS | _JOINS
    if moves or is_opaque(op) or not isinstance(op.target, compat.OpOverload):
        return False
    operands = [
        Operand(index, v.shape, torch.empty(v.shape, device="meta").stride(), v.dtype, v.device, v.layout, False)
        for index, v in enumerate(op.inputs)
    ]
    choice = decide(op.target, Local(op.target, *_filled(op, operands)), operands, value.layout.mesh).by_rule
    args = vars(_arguments(op))
    if choice is None:
        along = args.get("dim", args.get("dims"))
        if along is None or value is not op.inputs[0]:
            return False
        # A weight norm names the one dimension that it leaves alone.
        return (dim in dims_of(along, len(value.shape))) != (op.name == "_weight_norm")
    # A loss has a `when_split` for the batch only to take a mean, which its result's shape already shows.
    rule, algorithms = choice.rule, () if "reduction" in args else choice.rule.when_split
    joint = {None, *rule.whole, *(factor for factors, _ in algorithms for factor in factors)}
    own = [rule.operands.get(each, [None] * each.ndim)[dim] for each, v in zip(operands, op.inputs) if v is value]
    return not rule.arrange and any(factor in joint or factor not in rule.results[0] for factor in own)


def _filled(op: Op, inputs: Sequence[Any], other: Callable[[Any], Any] = lambda arg: arg) -> tuple[Any, Any]:
    def fill(arg: Any) -> Any:
        return inputs[arg.index] if isinstance(arg, Ref) else other(arg)

    return map_args(fill, op.args), {name: map_args(fill, arg) for name, arg in op.kwargs}


def _run(op: Op, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    def on_cpu(arg: Any) -> Any:
        return arg.cpu() if isinstance(arg, torch.Tensor) else _CPU if isinstance(arg, torch.device) else arg

    args, kwargs = _filled(op, inputs, on_cpu)
    returned = op.target(*args, **kwargs)
    return [returned] if op.picks is None else [returned[index] for index in op.picks]
