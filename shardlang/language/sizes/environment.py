"""The symbols of one trace, and the guards that say for which of their values the trace is valid."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from shardlang.errors import Source, refuse
from shardlang.language.sizes import polynomials as poly
from shardlang.language.sizes.polynomials import Polynomial
from shardlang.language.sizes.size import Size

Values = tuple[int, ...]
"""A number for each symbol of a trace, in the order in which the symbols were made."""

_RING = {operator.add: poly.add, operator.sub: poly.subtract, operator.mul: poly.multiply}
_HOLDS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
_OPPOSITE = {"==": "!=", "<": ">="}


@attrs.define(eq=False)
class _Variable:
    """A symbol, a quotient that is no polynomial, or a number that is computed from symbols in some other way."""

    name: str
    hint: int
    symbols: frozenset[int]
    """The symbols on which it depends."""
    compute: Callable[[Any], Any]
    least: int | None = None
    """A lower bound that follows from the guards."""
    equals: Polynomial | None = None
    """What a guard has shown it to be, in variables with lower numbers."""


@attrs.frozen
class SizeGuard:
    """The condition `polynomial <relation> 0`, and the line whose result depends on it."""

    polynomial: Polynomial
    relation: str
    source: Source = attrs.field(eq=False)
    symbols: frozenset[int] = attrs.field(eq=False)
    pins: bool = attrs.field(eq=False)
    """Whether the line needed a number, rather than compared two."""


class NeedsNumbers(BaseException):
    """Ends a trace that cannot go on with symbolic sizes, so that the function is traced with plain ones.

    It is no `Exception`, so that the user's code does not catch it.
    """

    def __init__(self, source: Source | None = None) -> None:
        self.source = source or Source.here()


class SizeEnv:
    """Does the arithmetic of `Size`s.

    Every comparison is answered with the numbers of the traced call, which are called hints. Reasoning about the
    polynomials only saves guards that follow from earlier ones.
    """

    def __init__(self) -> None:
        self.hints: Values = ()
        self.labels: list[str] = []
        """What each symbol stands for, such as "dimension 1 of x"."""
        self.symbols: list[Size] = []
        self.guards: dict[SizeGuard, None] = {}
        self.closed = False
        """Whether the trace is in use, so that it is too late for another guard."""
        self._variables: list[_Variable] = []
        self._quotients: dict[tuple[Polynomial, Polynomial], Polynomial] = {}
        self._sizes: dict[Polynomial, Size] = {}
        self._results: dict[Any, Any] = {}
        self._resolved: dict[Polynomial, Polynomial] = {}

    def symbol(self, hint: int, label: str) -> Size:
        """A new symbol, whose value in the traced call is `hint`."""
        number = len(self.hints)
        self.hints += (hint,)
        self.labels.append(label)
        self.symbols.append(self.size(self._new(f"s{number}", frozenset([number]), operator.itemgetter(number))))
        return self.symbols[-1]

    def computed(self, sizes: Sequence[Size], compute: Callable[[Values], int]) -> Size:
        """A number that depends on `sizes`, and that `compute` finds from the symbols' values."""
        symbols = frozenset[int]().union(*(self.symbols_of(size.polynomial) for size in sizes))
        return self.size(self._new(f"c{len(self._variables)}", symbols, functools.lru_cache(maxsize=256)(compute)))

    def _new(self, name: str, symbols: frozenset[int], compute: Callable[[Any], Any]) -> Polynomial:
        self._variables.append(_Variable(name, compute(self.hints), symbols, compute))
        return poly.variable(len(self._variables) - 1)

    def size(self, p: Polynomial) -> Any:
        """The one `Size` of a polynomial, or an int."""
        if poly.is_constant(p):
            return poly.constant_term(p)
        if p not in self._sizes:
            self._sizes[p] = Size(self, p, self._hint(p))
        return self._sizes[p]

    def _hint(self, p: Polynomial) -> int:
        return poly.evaluate(p, lambda number: self._variables[number].hint)

    def evaluate(self, p: Polynomial, values: Any) -> Any:
        return poly.evaluate(p, lambda number: self._variables[number].compute(values))

    def resolve(self, p: Polynomial) -> Polynomial:
        """The polynomial without the variables that guards have shown to equal something simpler."""

        def replacement(number: int) -> Polynomial:
            variable = self._variables[number]
            if variable.equals is not None:
                return self.resolve(variable.equals)
            symbols = [self.symbols[symbol].polynomial for symbol in variable.symbols]
            if poly.variable(number) not in symbols and all(poly.is_constant(self.resolve(s)) for s in symbols):
                return poly.constant(variable.hint)
            return poly.variable(number)

        if (found := self._resolved.get(p)) is None:
            found = self._resolved[p] = poly.substitute(p, replacement)
        return found

    def symbols_of(self, p: Polynomial) -> frozenset[int]:
        return frozenset[int]().union(*(self._variables[number].symbols for number in poly.variables(p)))

    def text(self, p: Polynomial) -> str:
        return self._text(self.resolve(p))

    def names_in(self, p: Polynomial) -> dict[str, Callable[[Values], int]]:
        """The names that the `text` of a polynomial uses, each with the function that gives its value."""
        used = set(re.findall(r"[a-z]\d+", self.text(p)))
        return {variable.name: variable.compute for variable in self._variables if variable.name in used}

    def _text(self, p: Polynomial) -> str:
        return poly.text(p, lambda number: self._variables[number].name)

    def describe(self, guard: SizeGuard) -> str:
        """Such as `s0 >= 2`."""
        p, relation = guard.polynomial, guard.relation
        if p[0][1] < 0:
            p, relation = poly.negate(p), {"<": ">", ">=": "<="}.get(relation, relation)
        left = tuple(term for term in p if term[0] and term[1] > 0)
        return f"{self._text(left)} {relation} {self._text(poly.subtract(left, p))}"

    def broken(self, values: Values) -> SizeGuard | None:
        """The first guard that does not hold. If `values` stops short, guards on later symbols are left out."""
        complete = len(values) >= len(self.hints)
        for guard in self.guards:
            applies = complete or max(guard.symbols) < len(values)
            if applies and not _HOLDS[guard.relation](self.evaluate(guard.polynomial, values), 0):
                return guard
        return None

    def admits(self, values: Values) -> bool:
        """Whether the trace is valid when its symbols have these values."""
        return self.broken(values) is None

    def apply(self, operation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        """One of Python's integer operators, on operands of which at least one is a `Size`."""
        key = operation, a.node if type(a) is Size else a, b.node if type(b) is Size else b
        if (result := self._results.get(key)) is None:
            p, q = (self.resolve(n.polynomial) if type(n) is Size else poly.constant(int(n)) for n in (a, b))
            result = self._apply(operation, p, q)
            self._results[key] = result
        return result

    def _apply(self, operation: Callable[[Any, Any], Any], p: Polynomial, q: Polynomial) -> Any:
        if operation in _RING:
            return self.size(_RING[operation](p, q))
        if operation is operator.floordiv:
            return self.size(self.resolve(self._quotient(p, q)))
        if operation is operator.mod:
            return self.size(self.resolve(poly.subtract(p, poly.multiply(q, self._quotient(p, q)))))
        if operation is operator.eq or operation is operator.ne:
            return self._decide(poly.subtract(p, q), "==") == (operation is operator.eq)
        if operation is operator.lt or operation is operator.ge:
            return self._decide(poly.subtract(p, q), "<") == (operation is operator.lt)
        return self._decide(poly.subtract(q, p), "<") == (operation is operator.gt)

    def _quotient(self, p: Polynomial, q: Polynomial) -> Polynomial:
        if self._decide(q, "=="):
            raise ZeroDivisionError("integer division or modulo by zero")
        if (exact := poly.divide(p, q)) is not None:
            return exact
        if not poly.is_constant(q):
            is_smaller = self._follows(p, ">=") and self._follows(poly.subtract(p, q), "<")
            return () if is_smaller else self._quotient_variable(p, q)
        n = poly.constant_term(q)
        if n < 0:
            return self._quotient(poly.negate(p), poly.negate(q))
        if not poly.is_constant(p) and p[0][1] < 0:
            return poly.negate(self._quotient(poly.add(poly.negate(p), poly.constant(n - 1)), q))
        whole, rest = poly.divmod_coefficients(p, n)
        if poly.is_constant(rest):
            return whole
        common = math.gcd(poly.content(rest), n)
        rest, _ = poly.divmod_coefficients(rest, common)
        return poly.add(whole, self._quotient_variable(rest, poly.constant(n // common)))

    def _quotient_variable(self, p: Polynomial, q: Polynomial) -> Polynomial:
        if (p, q) not in self._quotients:
            above, below = (text if text.isalnum() else f"({text})" for text in map(self._text, (p, q)))
            self._quotients[p, q] = self._new(
                f"({above} // {below})",
                self.symbols_of(p + q),
                lambda values: self.evaluate(p, values) // self.evaluate(q, values),
            )
            if poly.is_constant(q) and (least := self._least(p)) is not None:
                self._variables[-1].least = least // poly.constant_term(q)
        return self._quotients[p, q]

    def pin(self, size: Size) -> int:
        """The number in the traced call. From now on, the trace is valid only where the size is that number."""
        while not poly.is_constant(p := self.resolve(size.polynomial)):
            number = p[0][0][0]
            self._decide(poly.subtract(poly.variable(number), poly.constant(self._variables[number].hint)), "==", True)
        return size.as_traced

    def free(self) -> list[bool]:
        """For each symbol, whether the guards leave it more than one value."""
        return [not poly.is_constant(self.resolve(symbol.polynomial)) for symbol in self.symbols]

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """Takes further guards. What is made meanwhile is valid only for values that are admitted afterwards."""
        closed, self.closed = self.closed, False
        try:
            yield
        finally:
            self.closed = closed

    def _decide(self, p: Polynomial, relation: str, pins: bool = False) -> bool:
        """Whether `p <relation> 0` in the traced call. Guards that it stays so."""
        holds = _HOLDS[relation](self._hint(p), 0)
        relation, p = relation if holds else _OPPOSITE[relation], self._without_positive_factors(p)
        if relation in ("==", "!=") and p and p[0][1] < 0:
            p = poly.negate(p)
        if not poly.is_constant(p) and not self._follows(p, relation):
            self._add(SizeGuard(p, relation, Source.here(), self.symbols_of(p), pins))
        return holds

    def _without_positive_factors(self, p: Polynomial) -> Polynomial:
        if poly.is_constant(p):
            return p
        p, _ = poly.divmod_coefficients(p, poly.content(p))
        for number in p[0][0]:
            if (self._variables[number].least or 0) > 0:
                p = poly.divide(p, poly.variable(number)) or p
        return p

    def _least(self, p: Polynomial) -> int | None:
        """A lower bound, if the polynomial grows with each variable from that variable's own lower bound on."""
        bounds: dict[int, Any] = {number: self._variables[number].least for number in poly.variables(p)}
        if None in bounds.values():
            return None
        shifted = poly.substitute(p, lambda number: poly.add(poly.variable(number), poly.constant(bounds[number])))
        return poly.constant_term(shifted) if all(c > 0 for monomial, c in shifted if monomial) else None

    def _follows(self, p: Polynomial, relation: str) -> bool:
        def at_least(p: Polynomial, n: int) -> bool:
            return (least := self._least(p)) is not None and least >= n

        if relation == "!=":
            return at_least(p, 1) or at_least(poly.negate(p), 1)
        return at_least(p, 0) if relation == ">=" else relation == "<" and at_least(poly.negate(p), 1)

    def _add(self, guard: SizeGuard) -> None:
        if guard in self.guards:
            return
        if self.closed:
            raise refuse(
                "This number is a size that was symbolic while a shard_fn was traced, and has outlived that trace.",
                "A shard_fn must be pure: return the size instead of storing it.",
            )
        self.guards[guard] = None
        (monomial, factor), rest = guard.polynomial[0], guard.polynomial[1:]
        variable, offset = self._variables[monomial[0]], poly.constant_term(rest)
        if len(monomial) > 1:
            return
        if guard.relation == "==":
            # A replacement must not bring in a symbol that is made later, whose value may not be known yet.
            if factor == 1 and max(guard.symbols) == max(variable.symbols):
                variable.equals = poly.negate(rest)
                self._resolved.clear()
                self._results.clear()
        elif poly.is_constant(rest) and guard.relation == "!=":
            if variable.least is not None and factor * variable.least + offset == 0:
                variable.least += 1
        elif poly.is_constant(rest) and (factor > 0) == (guard.relation == ">="):
            least = -(offset // factor) if factor > 0 else offset // -factor + 1
            variable.least = least if variable.least is None else max(least, variable.least)
