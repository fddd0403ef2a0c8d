"""Polynomials with integer coefficients in numbered variables. Equal polynomials are equal tuples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

Monomial = tuple[int, ...]
"""The variables that are multiplied, highest number first. A square has its variable twice."""
Polynomial = tuple[tuple[Monomial, int], ...]
"""Each monomial with its coefficient, in descending order, so that a constant term is last. Zero has no terms."""


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted([term for term in sums.items() if term[1]], reverse=True))


def constant(n: int) -> Polynomial:
    return (((), n),) if n else ()


def variable(number: int) -> Polynomial:
    return (((number,), 1),)


def is_constant(p: Polynomial) -> bool:
    return not p or not p[0][0]


def constant_term(p: Polynomial) -> int:
    return p[-1][1] if p and not p[-1][0] else 0


def variables(p: Polynomial) -> set[int]:
    return {number for monomial, _ in p for number in monomial}


def add(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collected(p + q)


def negate(p: Polynomial) -> Polynomial:
    return tuple([(monomial, -coefficient) for monomial, coefficient in p])


def subtract(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collected(p + negate(q))


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(m + n, reverse=True)), a * b) for m, a in p for n, b in q)


def divide(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """The quotient, if long division leaves no remainder."""
    quotient: Polynomial = ()
    while p:
        rest = list(p[0][0])
        for number in q[0][0]:
            if number not in rest:
                return None
            rest.remove(number)
        if p[0][1] % q[0][1]:
            return None
        term = ((tuple(rest), p[0][1] // q[0][1]),)
        quotient, p = add(quotient, term), subtract(p, multiply(term, q))
    return quotient


def divmod_coefficients(p: Polynomial, n: int) -> tuple[Polynomial, Polynomial]:
    return _collected((m, a // n) for m, a in p), _collected((m, a % n) for m, a in p)


def content(p: Polynomial) -> int:
    """The greatest common divisor of the coefficients."""
    return math.gcd(*(coefficient for _, coefficient in p))


def substitute(p: Polynomial, replacement: Callable[[int], Polynomial]) -> Polynomial:
    total: Polynomial = ()
    for monomial, coefficient in p:
        term = constant(coefficient)
        for number in monomial:
            term = multiply(term, replacement(number))
        total += term
    return _collected(total)


def evaluate(p: Polynomial, value: Callable[[int], Any]) -> Any:
    total = 0
    for monomial, term in p:
        for number in monomial:
            term = term * value(number)
        total = total + term
    return total


def text(p: Polynomial, name: Callable[[int], str]) -> str:
    """A Python expression, such as `2*s0*s1 - 1`."""
    terms = []
    for monomial, coefficient in sorted(p, key=lambda term: term[1] < 0):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + [*map(name, monomial[::-1])]
        terms.append(f"{'-' if coefficient < 0 else '+'} {'*'.join(factors)}")
    return " ".join(terms).removeprefix("+ ") or "0"
