"""Rules that users register for their own kernels. Unlike a built-in rule, one raises if a call does not fit it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from shardlang.errors import ShardTypeError, refuse
from shardlang.graph.nodes import map_args
from shardlang.language.layout import Shape
from shardlang.rules.factoring import Call, Factor, Factoring, Operand, trailing

Term = tuple[str, ...]

REGISTERED: list[Pattern] = []
"""Every rule that users have registered. A trace is stale once this has grown."""

_NAME = re.compile(r"\.\.\.|[^\W\d]\w*")
_SPELLING = 'Name the dimensions of each tensor argument and each result, as in "... d, d -> ... d".'


@attrs.frozen
class Pattern:
    name: str
    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    whole: tuple[str, ...]

    @staticmethod
    def parse(name: str, text: Any, whole: Any) -> Pattern:
        if not isinstance(text, str):
            raise refuse(f"The pattern for {name} must be a string, but is {text!r}.", _SPELLING)
        if text.count("->") != 1:
            raise refuse(f'The pattern {text!r} needs one "->" between the arguments and the results.', _SPELLING)
        operands, results = (tuple(_term(term, text) for term in side.split(",")) for side in text.split("->"))
        if any("..." in term for term in results) and not any("..." in term for term in operands):
            raise refuse(f'In the pattern {text!r}, a result has "...", but no argument does.', _SPELLING)
        listed = whole if isinstance(whole, list | tuple | set | frozenset) else [whole or ""]
        kept = tuple(factor for entry in listed for factor in str(entry).replace(",", " ").split())
        known = dict.fromkeys(factor for term in (*operands, *results) for factor in term)
        if unknown := [factor for factor in kept if factor not in known]:
            raise refuse(f"whole names {unknown[0]!r}, but the pattern {text!r} has only {', '.join(known)}.")
        return Pattern(name, operands, results, kept)

    def __str__(self) -> str:
        return " -> ".join(", ".join(" ".join(term) for term in side) for side in (self.operands, self.results))

    def __call__(self, call: Call) -> Factoring:
        if len(call.results) != len(self.results):
            raise self._mismatch_error(
                f"it names {len(self.results)} results, and the call returns {len(call.results)}"
            )
        operands = {o: self._fit(term, o.shape, f"tensor {o.index + 1}") for o, term in self._terms(call)}
        results = [
            self._fit(term, result.shape, f"result {i + 1}")
            for i, (term, result) in enumerate(zip(self.results, call.results))
        ]
        self._check_sizes(
            [(factors, operand.shape) for operand, factors in operands.items()],
            [(factors, result.shape) for factors, result in zip(results, call.results)],
        )
        whole = {f for factors in operands.values() for f in factors if _name(f) in self.whole}
        summed = {f for factors in operands.values() for f in factors} - {*results[0], *whole, None}
        weight = call.operands[1] if summed and len(call.operands) > 1 else None
        return Factoring(operands, results, whole=whole, weight=weight, opaque=True)

    def expected_shapes(self, call: Call) -> list[Shape]:
        """The results' shapes as far as the operands give them. A dimension that no operand has gets the size 1."""
        sizes: dict[Factor, int] = {}
        for operand, term in self._terms(call):
            for factor, n in zip(self._fit(term, operand.shape, f"tensor {operand.index + 1}"), operand.shape):
                if factor is not None and sizes.get(factor, 1) == 1:
                    sizes[factor] = n
        ellipsis = trailing(sum(isinstance(factor, tuple) for factor in sizes))
        terms = [[f for name in term for f in (ellipsis if name == "..." else [name])] for term in self.results]
        return [tuple(sizes.get(factor, 1) for factor in term) for term in terms]

    def _terms(self, call: Call) -> list[tuple[Operand, Term]]:
        """Pairs each tensor argument with its term of the pattern. An optional tensor may have been passed as None."""
        if len(call.operands) == len(self.operands):
            return list(zip(call.operands, self.operands))
        leaves: list[Any] = []
        map_args(leaves.append, [*call.given.args, *call.given.kwargs.values()])
        places = [leaf for leaf in leaves if leaf is None or isinstance(leaf, Operand)]
        pairs = [(place, term) for place, term in zip(places, self.operands) if place is not None]
        in_order = all(place is not None for place in places[: len(call.operands)])
        if len(pairs) != len(call.operands) or not (in_order or len(places) == len(self.operands)):
            raise self._mismatch_error(f"it names {len(self.operands)} tensors, and the call has {len(call.operands)}")
        return pairs

    def _fit(self, term: Term, shape: Shape, subject: str) -> list[Factor]:
        factors: list[Factor] = [None if name == "_" else name for name in term]
        if "..." in term and len(shape) >= len(term) - 1:
            at = term.index("...")
            factors[at : at + 1] = trailing(len(shape) - len(term) + 1)
        if len(factors) != len(shape):
            advice = 'Give each dimension one name, with spaces between names. "..." stands for any number of them.'
            raise self._mismatch_error(f'it calls {subject} "{" ".join(term)}", but its shape is {list(shape)}', advice)
        return factors

    def _check_sizes(self, *sides: Iterable[tuple[Sequence[Factor], Shape]]) -> None:
        sizes: dict[Factor, int] = {}
        for may_broadcast, side in zip((True, False), sides):
            for factor, n in (pair for factors, shape in side for pair in zip(factors, shape)):
                if factor is None or (n == 1 and may_broadcast):
                    continue
                if sizes.setdefault(factor, n) != n:
                    advice = 'Dimensions of different sizes need different names; "_" is one that stays whole.'
                    raise self._mismatch_error(f"{_name(factor)!r} is both {sizes[factor]} and {n} long", advice)

    def _mismatch_error(self, why: str, advice: str = "") -> ShardTypeError:
        return refuse(f'The rule "{self}" does not fit this call of {self.name}: {why}.', advice)


def _name(factor: Factor) -> Any:
    return factor[0] if isinstance(factor, tuple) else factor


def _term(term: str, text: str) -> Term:
    names = tuple(_NAME.findall(term))
    if stray := _NAME.sub(" ", term).split():
        raise refuse(f"In the pattern {text!r}, {stray[0]!r} is not the name of a dimension.", _SPELLING)
    if twice := [name for name in names if name != "_" and names.count(name) > 1]:
        advice = 'Give each dimension a name of its own; "_" is one that stays whole.'
        raise refuse(f"In the pattern {text!r}, one tensor has {twice[0]!r} twice.", advice)
    return names
