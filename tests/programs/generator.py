"""Composes steps into programs."""

import contextlib
import functools
import math
import random

import attrs
import torch

import shardlang as sl
from shardlang.graph.tuning import Tuning
from tests.programs import effects, moves, ops, reads
from tests.programs.program import Program
from tests.programs.writer import Unfit, Writer

MESHES = [
    dict(zip(["dp", "tp", "cp"], sizes))
    for sizes in [(2,), (3,), (4,), (5,), (2, 2), (2, 2), (2, 3), (3, 2), (4, 2), (2, 4), (3, 3), (2, 2, 2)]
    + [(2, 3, 2), (1,), (1, 2), (3, 1), (2, 1, 2), (1, 3, 2)]
]
MOST_STEPS = 16
SIZES = [4, 3, 6, 2, 5, 1, 8, 7, 12, 4, 6, 2, 3, 12, 9, 0]
LATER_SIZES = [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 1]
SWITCHES = [field.name for field in attrs.fields(Tuning) if isinstance(field.default, bool) and field.name != "compile"]
BUCKETS_MB = [25, 0, 300 / 2**20]


def checkpoint(w):
    effects.checkpoint(w, add_steps)


def nested_call(w):
    effects.nested_call(w, add_steps)


STEPS = [
    *(ops.unary, ops.along, ops.view, ops.binary, moves.reshard, effects.update) * 4,
    *(ops.reshape, ops.linear, ops.layers, ops.matmul, checkpoint, nested_call) * 2,
    *(ops.split, ops.alike, ops.concatenate, ops.einsum, ops.norm, ops.batch_norm, ops.look_up, ops.cross_entropy),
    *(ops.attention, ops.convolution, ops.mixed_precision, ops.random_numbers, ops.tensor_parallel),
    *(effects.without_gradients, moves.absent_axis, effects.show, reads.read, reads.branch),
]
STEPS_ON_PIECES = [
    *(moves.into_pieces, moves.all_reduce, moves.as_chunks) * 3,
    *(moves.as_terms, moves.all_gather, moves.reduce_scatter, moves.all_to_all, moves.ppermute) * 2,
    *(moves.axis_index, moves.side_by_side, ops.by_size, ops.by_size),
]


def add_steps(w, count):
    for _ in range(count):
        with contextlib.suppress(Unfit), w.all_or_nothing():
            w.choice(STEPS + STEPS_ON_PIECES * bool(w.may_vary))(w)


def generate(seed, meshes=MESHES):
    """A program that is legal by the rules of the language, on one of `meshes`, with arguments and tuning options."""
    rng = random.Random(seed)
    mesh = sl.Mesh.abstract(rng.choice(meshes))
    may_vary = [axis for axis in mesh.shape if axis != "stage" and rng.random() < 0.3]
    w = Writer(rng, mesh, may_vary, rng.choices(SIZES, k=3))
    with torch.random.fork_rng():
        shape = tuple(w.size() for _ in range(w.choice([2, 3, 2, 1])))
        while math.prod(shape) > 300:
            shape = shape[1:]
        w.argument(shape, [axis for axis in may_vary if not w.chance(3)])
        add_steps(w, w.number(2, MOST_STEPS))
    unread = [x for x in w.visible if x not in w.read]
    results = dict.fromkeys([*reversed(unread), w.pick()])
    options = {name: w.chance(2) for name in SWITCHES} | {"bucket_mb": w.choice(BUCKETS_MB), "rng": "whole"}
    options["overlap_chunks"] = w.choice([1, 2, 3, 4])
    return Program(
        mesh.shape,
        options,
        tuple(w.outside),
        tuple(w.parameters),
        tuple(w.body),
        tuple((x.name, w.some_type(x.shape, x.varying) if w.chance(3) else "<>") for x in results),
        ragged=any(None in x.shape for x in w.variables),
        later=later_sizes(w),
    )


def later_sizes(w):
    """The second call makes some sizes symbolic, and the third reuses that trace, or fails one of its guards."""
    fixed = {n for x in w.variables if any(line.startswith(f"{x} =") for line in w.outside) for n in x.shape}
    sizes = sorted({n for parameter in w.parameters for n in parameter.stored.shape if n > 1} - fixed)
    changing = w.rng.sample(sizes, min(len(sizes), w.number(1, 2)))
    # Adding a multiple of 12 keeps a size's remainder on most meshes, and so keeps more programs legal.
    return tuple({n: w.choice(LATER_SIZES) if w.chance(3) else n + more for n in changing} for more in (12, 24))


@functools.cache
def numbered(seed):
    """`generate`, remembered for the tests that go through the same programs."""
    return generate(seed)
