"""Runs one entry of `op_db` in many layouts, and gives it a verdict."""

import functools
import random
import traceback

import attrs
import torch
from torch.utils import _pytree as pytree

import shardlang as sl
from tests.ops.layouts import coordinates, layouts, mesh_of, place
from tests.ops.rounding import TRIALS, Bounds, widener
from tests.ops.samples import DTYPES, SEED, identical, quietly, samples, why_unusable
from tests.reference import without_a_rule

RULE, FALLBACK, REFUSED, CRASHED, WRONG = VERDICTS = ("rule", "fallback", "refused", "crashed", "wrong")
NO_SAMPLE, NOTHING_TO_SPLIT = "no sample", "nothing to split"
SAMPLES = 6


@attrs.frozen
class Outcome:
    name: str
    verdict: str
    detail: str = ""
    runs: int = 0
    splits: int = 0
    """The runs in which only the first operand was split."""
    kept: int = 0
    """Those of them that gathered nothing in forward."""
    rounded: int = 0
    """The `bfloat16` runs that were less accurate than one device, because ranks added terms in `bfloat16`."""


def gradients_flow(result, sample, cast=lambda tensor: tensor):
    """Runs backward with seeded cotangents, which are no more precise than a `bfloat16` sample."""
    generator = torch.Generator().manual_seed(SEED)
    outputs = [t for t in pytree.tree_leaves(sample.for_gradient(result)) if getattr(t, "requires_grad", False)]
    dtype = torch.bfloat16 if sample.is_bfloat16 else torch.float64
    drawn = [torch.randn(t.shape, generator=generator, dtype=torch.float64).to(dtype) for t in outputs]
    torch.autograd.backward(outputs, [cast(cotangent).to(t.dtype) for cotangent, t in zip(drawn, outputs)])


def reference(sample, cast=lambda tensor: tensor):
    """One device's results, and its gradients or None if it cannot find them."""
    tensors = [cast(t.detach()).clone().requires_grad_(t.requires_grad) for t in sample.tensors]
    torch.manual_seed(SEED)
    results = sample.function(*tensors)
    try:
        gradients_flow(results[0], sample, cast)
    except RuntimeError:
        return results, None
    return results, [t.grad for t in tensors]


@functools.lru_cache(maxsize=1)
def _in_float64(sample):
    """The references for a `bfloat16` sample: exact, and then with moved inputs. None if they draw other numbers."""
    reference(sample)
    drawn = torch.get_rng_state()
    found = [reference(sample, widener(seed)) for seed in range(1 + TRIALS)]
    return found if torch.get_rng_state().equal(drawn) else None


def whole(value):
    """The whole of a sharded value, whose replicas must agree."""
    if not isinstance(value, sl.Sharded):
        return value
    differing = [axis for axis in value.mesh.shape if str(value.type[axis]) not in ("I", "R")]
    seen = {}
    for coords, shard in zip(coordinates(value.mesh), value.shards):
        assert shard.dtype == value.dtype, f"a shard is {shard.dtype}, and its type says {value.dtype}"
        # A real rank without a graph would skip the backward collectives that the others wait in.
        assert shard.requires_grad == value.requires_grad, "only some shards have a gradient"
        first = seen.setdefault(tuple(coords[axis] for axis in differing), shard)
        assert identical(first, shard), "replicas differ"
    full = value.full()
    assert full.shape == value.shape, f"the shards make up {full.shape}, and the type says {value.shape}"
    return full


def same(got, wanted, what, defined=True):
    if isinstance(wanted, torch.Tensor):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"{what} is {got.dtype} {got.shape}"
        if defined and not identical(got, wanted):
            torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda text: f"{what}: {text}")
    else:
        assert got == wanted, f"{what} is {got}, not {wanted}"


def sums_in_bfloat16(function, args, phase=None):
    """Whether ranks add `bfloat16` terms, in `phase` or at all. Only then does `reduce_dtype` change the bytes."""
    plans = [sl.shard_fn(function, rng="whole", reduce_dtype=dtype).plan(*args) for dtype in (None, torch.float32)]
    narrow, wide = (sum(c.bytes for c in plan.collectives if phase in (None, c.phase)) for plan in plans)
    return narrow != wide


def compare(sample, expected, mesh, types):
    """Raises `AssertionError` unless values and gradients are one device's.

    Returns the plan, and whether some error was explained only by terms that ranks added in `bfloat16`.
    """
    results, gradients = expected
    function = sl.shard_fn(sample.function, rng="whole")
    args = [place(tensor, mesh, text) for tensor, text in zip(sample.tensors, types)]
    rounded = []

    def check(kind, number, got, wanted):
        what = f"{kind} {number}"
        inexact = sample.is_bfloat16 and sample.defined and torch.is_tensor(wanted) and wanted.is_floating_point()
        if not inexact or identical(got, wanted) or (references := _in_float64(sample)) is None:
            return same(got, wanted, what, sample.defined)
        same(got, wanted, what, defined=False)
        exact, *moved = (pytree.tree_leaves(found[kind == "gradient"])[number].detach() for found in references)
        bounds = Bounds(wanted, exact, moved)
        if (excess := bounds.excess(got)) > 0:
            with mesh:
                summed = sums_in_bfloat16(sample.function, args, "forward" if kind == "result" else None)
            # The gradient of an R operand is a pending sum, which `full` adds up.
            summed |= kind == "gradient" and "R" in types[number]
            allowed = bounds.of_rounded_terms(mesh.size) if summed else 0
            assert excess <= allowed, f"{what} has an error of {excess - allowed:.3g} more than rounding explains"
            rounded.append(what)

    with mesh:
        mesh.manual_seed(SEED)
        got, plan = function(*args), function.plan(*args)
    got = pytree.tree_map(whole if sample.defined else sl.Sharded.full, got)
    pairs = list(zip(pytree.tree_leaves(got), pytree.tree_leaves(results), strict=True))
    for number, (a, b) in enumerate(pairs):
        check("result", number, a, b)
        flags = [getattr(t, "requires_grad", False) for t in (a, b)]
        assert flags[0] == flags[1], f"result {number} has requires_grad={flags[0]}"
    if gradients is not None and sample.defined:
        gradients_flow(got[0], sample)
        for number, (arg, tensor, wanted) in enumerate(zip(args, sample.tensors, gradients)):
            if tensor.requires_grad:
                found = [torch.zeros_like(tensor) if g is None else whole(g) for g in (arg.grad, wanted)]
                check("gradient", number, *found)
    return plan, bool(rounded)


def _splits_first_operand(tensors, types):
    """Whether the first operand with something to split is split along such a dimension, and all else is whole."""
    at = next((i for i, tensor in enumerate(tensors) if tensor.numel() > 1), None)
    if at is None or any(text != "<a: I>" for i, text in enumerate(types) if i != at):
        return False
    return any(n > 1 and types[at] == f"<a: S({d})>" for d, n in enumerate(tensors[at].shape))


def _runs(chosen, rng, most):
    """Each sample in each of its layouts, or in the `most` of them, and then in two of those without gradients."""
    for sample in chosen:
        found = layouts(sample.tensors, rng)
        found = rng.sample(found, most) if most and most < len(found) else found
        expected = reference(sample)
        yield from ((sample, expected, *layout) for layout in found)
        if any(t.requires_grad for t in sample.tensors):
            frozen = sample.frozen()
            expected = reference(frozen)
            yield from ((frozen, expected, *layout) for layout in rng.sample(found, min(2, len(found) // 2)))


def sweep(name, count=SAMPLES, seed=0, dtypes=DTYPES, most=None):
    """An entry's verdict is the worst of its runs. A rule that kept no split counts as the fallback."""
    runs = splits = kept = rounded = 0
    problems = {}
    with quietly():
        chosen = samples(name, count, seed, dtypes)
        for sample, expected, sizes, types in _runs(chosen, random.Random(f"{name} {seed}"), most):
            runs += 1
            where = f"{sample.label}, shapes {[list(t.shape) for t in sample.tensors]} as {types} on {list(sizes)}"
            try:
                plan, less_accurate = compare(sample, expected, mesh_of(*sizes), types)
            except sl.ShardTypeError as error:
                problems.setdefault(REFUSED, f"{str(error).splitlines()[0]}\n{where}")
            except AssertionError as error:
                problems.setdefault(WRONG, f"{error}\n{where}")
            except Exception:
                problems.setdefault(CRASHED, f"{traceback.format_exc(-3)}{where}")
            else:
                rounded += less_accurate
                if _splits_first_operand(sample.tensors, types):
                    splits += 1
                    kept += not any(c.kind == "all_gather" and c.phase == "forward" for c in plan.collectives)
                if ruleless := without_a_rule(plan):
                    problems.setdefault(FALLBACK, f"No rule for {ruleless[0]}.\n{where}")
    if not chosen:
        return Outcome(name, NO_SAMPLE, why_unusable(name))
    if not problems and not any(t.numel() > 1 for sample in chosen for t in sample.tensors):
        return Outcome(name, NOTHING_TO_SPLIT, runs=runs)
    if not kept:
        problems.setdefault(FALLBACK, "Every split was gathered.")
    verdict = max(problems, key=VERDICTS.index, default=RULE)
    return Outcome(name, verdict, problems.get(verdict, ""), runs, splits, kept, rounded)
