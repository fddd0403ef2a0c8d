"""Arithmetic on symbolic sizes is Python's integer arithmetic, wherever the guards hold."""

import copy
import itertools
import math
import operator
import pickle
import random

import numpy
import pytest
import torch

from shardlang.errors import ShardTypeError
from shardlang.graph.per_rank import Extent
from shardlang.language.sizes import Size, SizeEnv, as_dimension, at_sizes, hinted, pinned, resolved, structure

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
TESTS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def symbols(*hints):
    env = SizeEnv()
    return env, *(env.symbol(hint, f"size {i}") for i, hint in enumerate(hints))


def random_program(seed, numbers):
    """Every number that a straight-line program with comparisons, pins and divisions by zero computes."""
    draw, numbers = random.Random(seed), list(numbers)
    results = [n >= draw.randrange(3) for n in numbers]
    for _ in range(7):
        a, b = draw.choice(numbers), draw.choice([*numbers, draw.randrange(-3, 5)])
        a, b = (a, b) if draw.random() < 0.7 else (b, a)
        operation = draw.choice([*ARITHMETIC * 3, *TESTS, lambda a, b: int(a)])
        try:
            result = operation(a, b)
        except ZeroDivisionError:
            result = "division by zero"
        results.append(result)
        numbers.append(1 if operation in TESTS or isinstance(result, str) else result)
    return results


def test_results_are_those_of_integers_at_all_sizes_that_the_guards_admit():
    admitted = 0
    for seed in range(300):
        hints = tuple(random.Random(-seed).choices(range(-1, 9), k=2))
        env, *sizes = symbols(*hints)
        results = random_program(seed, sizes)
        assert env.admits(hints)
        for values in filter(env.admits, itertools.product(range(-1, 9), repeat=2)):
            assert at_sizes(results, values) == random_program(seed, values), (seed, hints, values)
            admitted += 1
    assert admitted > 3000


def test_what_follows_from_earlier_guards_adds_none():
    env, batch, length = symbols(4, 10)
    as_dimension(batch), as_dimension(length)
    assert batch * (length + 1) * 64 // ((length + 1) * 16) == 4 * batch
    assert batch * length * 64 > length * 64 > 64 and length - 1 != 0 and (length + 3) // 4 >= 1
    assert [env.describe(guard) for guard in env.guards] == ["s0 > 1", "s1 > 1"]


@pytest.mark.parametrize(
    "use",
    [
        range,
        float,
        hash,
        str,
        math.sqrt,
        numpy.arange,
        lambda n: f"{n:3d}",
        lambda n: n / 2,
        lambda n: 0.5 * n,
        lambda n: n**-0.5,
        lambda n: 1 << n,
        lambda n: [0] * n,
        lambda n: "abcdefgh"[:n],
        lambda n: n.bit_length(),
        lambda n: numpy.ones(2) * n,
        lambda n: pickle.loads(pickle.dumps(n)),
        lambda n: repr(torch.Size([n])),
    ],
)
def test_code_that_needs_the_number_gets_it_and_pins_the_size(use):
    env, n = symbols(6)
    assert repr(use(n)) == repr(use(6))
    assert env.admits((6,)) and not env.admits((7,))
    (guard,) = env.guards
    assert guard.pins and guard.source.file == __file__
    assert type(resolved(n)) is int


def test_a_pinned_quotient_leaves_the_size_itself_free():
    env, n = symbols(20)
    assert list(range(-(-n // 8))) == [0, 1, 2]
    assert [size for size in range(40) if env.admits((size,))] == list(range(17, 25))


def test_a_size_passes_for_an_int_without_being_pinned():
    env, n = symbols(6)
    assert isinstance(n, int) and isinstance(n, torch.SymInt) and n != None and n not in ("a", (1,))  # noqa: E711
    assert n < math.inf and n > 2.5 and type(copy.deepcopy(n)) is Size and type(math.ceil(n)) is Size
    assert hash(structure((n, [2, n + 1]))) == hash(structure((n, (2, 1 + n))))
    assert [size for size in range(6) if env.admits((size,))] == [3, 4, 5]


def test_pytorch_computes_with_sizes():
    env, n = symbols(6)
    x = torch.empty(3, as_dimension(n), 4, device="meta")
    assert [resolved(stride).text for stride in (x.stride(0), x.numel())] == ["4*s0", "12*s0"]
    assert x.is_contiguous() and env.admits((9,))


def test_substitution_reaches_into_containers_and_attrs_classes():
    env, n = symbols(6)
    thing = {"a": [Extent(n + 1, ()), slice(0, n)], "b": torch.Size([2, n])}
    assert at_sizes(thing, (9,)) == {"a": [Extent(10, ()), slice(0, 9)], "b": torch.Size([2, 9])}
    assert hinted(thing) == at_sizes(thing, (6,)) and not env.guards
    assert pinned(thing) == hinted(thing) and not env.admits((9,))


def test_guards_on_later_symbols_wait_for_their_values():
    env, first = symbols(6)
    assert first > 2
    assert env.symbol(7, "a value that is read") == first + 1
    assert env.admits((3,)) and not env.admits((2,)) and env.admits((3, 4)) and not env.admits((3, 5))


def test_a_size_that_outlives_its_trace_cannot_decide_anything_new():
    env, n = symbols(6)
    assert n > 2
    env.closed = True
    assert n > 0
    with pytest.raises(ShardTypeError, match="outlived"):
        int(n)
