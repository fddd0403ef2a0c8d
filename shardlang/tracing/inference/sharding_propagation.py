"""Sharding propagation: the layouts of one op's operands and results, cached by its arguments' shapes and types."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat, rules  # noqa: F401  (importing `rules` fills the table)
from shardlang.errors import refuse
from shardlang.graph.nodes import Ref, map_args
from shardlang.language.mesh_shape import MeshShape
from shardlang.language.sizes import Size, hinted, pinned, sizes_in
from shardlang.rules.factoring import Call, Expansion, Factoring, Local, Operand, Solution, named
from shardlang.rules.pointwise import pointwise
from shardlang.rules.solver import solve
from shardlang.rules.table import EXPANSIONS, KERNEL_WRAPPERS, RULES, look_up
from shardlang.tracing.inference.shapes import Inferred, infer, inner_ops, name_of
from shardlang.tracing.inference.symbolic_shapes import infer_symbolic, with_numbers


@attrs.frozen
class Choice:
    """One way to run an op: its rule, the layouts that the solver chose, and the call that each rank makes."""

    rule: Factoring
    solution: Solution
    local: Local
    gathered: tuple[str, ...]
    """The axes along which an operand is split, and the op runs whole."""


class ShardingDecision:
    """What is known about a call from its arguments' shapes and types: its results, and the ways to run it."""

    def __init__(self, op: Any, given: Local, operands: Sequence[Operand], mesh: MeshShape) -> None:
        self.mesh, self.name = mesh, name_of(op)
        symbolic = bool(sizes_in(given))
        inferred = infer_symbolic(op, given, operands) if symbolic else None
        if symbolic and inferred is None:
            op, given, operands = with_numbers(pinned, op, given, operands)
        self.inferred: Inferred = inferred or infer(op, given, operands)
        self.call = Call(op, named(op, given.args, given.kwargs), tuple(operands), self.inferred.results, given)
        self.expansion: Expansion | None = look_up(EXPANSIONS, op)
        self.is_aten = isinstance(op, compat.OpOverload)

    @functools.cached_property
    def by_rule(self) -> Choice | None:
        rule = look_up(RULES, self.call.op if self.is_aten else self.call.op.function)
        factoring = rule(self.call) if rule else None
        if not self.is_aten and self.call.op.elementwise:
            factoring = attrs.evolve(pointwise(self.call), opaque=True)
        return None if factoring is None else self._choose(factoring)

    @functools.cached_property
    def gathered(self) -> Choice:
        """The fallback: the call on whole operands, which is right for any op."""
        results = [[None] * result.ndim for result in self.call.results]
        return self._choose(Factoring({}, results, opaque=not self.is_aten or self.call.op.namespace != "aten"))

    def has(self, kinds: str) -> bool:
        return any(operand.layout.axes(kinds) for operand in self.call.operands)

    @functools.cached_property
    def random(self) -> bool:
        call = self.call
        if not self.is_aten:
            return call.op.random
        if torch.Tag.nondeterministic_seeded not in call.op.tags:
            return False
        if call.get("generator") is not None:
            raise refuse(f"{self.name} cannot take a generator inside a shard_fn.", "Use mesh.manual_seed(n).")
        return all(call.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))

    @functools.cached_property
    def hides_autocast(self) -> bool:
        """Whether autocast applies only to ops inside this composite op, which the trace would not otherwise see."""
        op, device = self.call.op, self.call.out.device.type
        if not self.is_aten or not compat.is_composite(op) or compat.has_autocast_rule(op, device):
            return False
        return any(
            compat.has_autocast_rule(i, device) for i in inner_ops(*hinted((self.call.given, self.call.operands)))
        )

    def _choose(self, factoring: Factoring) -> Choice:
        self._check_varying()
        solution = solve(self.call, factoring, self.mesh)
        local = factoring.local(solution) if factoring.local else self.call.given

        def refs(args: Any) -> Any:
            return map_args(lambda arg: Ref(arg.index) if isinstance(arg, Operand) else arg, args)

        kwargs = {name: refs(arg) for name, arg in local.kwargs.items()}
        target = look_up(KERNEL_WRAPPERS, local.target) or local.target
        split = {axis for operand in self.call.operands for axis in operand.layout.axes("S")}
        gathered = self.mesh.real(list(split.difference(*(layout.axes("SA") for layout in solution.operands))))
        return Choice(factoring, solution, Local(target, refs(local.args), kwargs), gathered)

    def _check_varying(self) -> None:
        for axis in self.mesh.axes:
            layouts = {operand.layout.kind(axis)[0]: operand.layout for operand in self.call.operands}
            if "V" in layouts and (other := layouts.get("S") or layouts.get("P") or layouts.get("A")):
                chunk = f', or sl.reinterpret(..., "<{axis}: V>") for each rank\'s chunk' * ("S" in layouts)
                raise refuse(
                    f"{self.name} mixes <{axis}: V> with {other.type_on([axis])}.",
                    f"Each rank along {axis!r} holds its own piece, and nothing says how it relates to the other "
                    f'operand.\nUse sl.reshard(..., "<{axis}: R>") to give every rank the whole operand{chunk}.',
                )


_CACHE: dict[Any, ShardingDecision] = {}
_CACHE_SIZE = 20_000


def forget() -> None:
    """Clears the cache. Call it when the table of rules changes."""
    _CACHE.clear()


def _hashable(arg: Any) -> Any:
    kind = type(arg)
    if kind is list or kind is tuple:
        return tuple([_hashable(item) for item in arg])
    if kind is Size:
        return arg.node
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but ops tell them apart.
    return arg if kind is Operand else (kind, repr(arg) if kind is float or kind is complex else arg)


def decide(op: Any, given: Local, operands: Sequence[Operand], mesh: MeshShape) -> ShardingDecision:
    if not isinstance(op, compat.OpOverload):
        return ShardingDecision(op, given, operands, mesh)
    key = (op, mesh, torch.get_default_dtype(), _hashable(given.args), _hashable(tuple(given.kwargs.items())))
    decision = _CACHE.get(key)
    if decision is None:
        if len(_CACHE) >= _CACHE_SIZE:
            forget()
        decision = _CACHE[key] = ShardingDecision(op, given, operands, mesh)
    return decision
