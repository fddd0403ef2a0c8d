"""Calls entries of `op_db` at many sizes through one function, so that a symbolic trace serves most of them.

Each call must give one device's values and gradients, and plan the collectives that a static trace plans. A call that
a static trace refuses, or cannot run, must fail too.
"""

import argparse
import collections
import fnmatch
import random
import sys
import traceback

import attrs
import torch
from torch.utils import _pytree as pytree

import shardlang as sl
from tests.ops.layouts import mesh_of, place
from tests.ops.samples import ENTRIES, SEED, quietly, samples
from tests.ops.sweep import WRONG, gradients_flow, reference, same, whole

SYMBOLIC, PINNED, UNCHANGED = "symbolic", "pinned", "no size can change"
_FATAL_AT_ZERO = ("batch_norm", "instance_norm", "group_norm")


def resized(sample, old, new, only_first=False):
    """The sample with size `new` in every dimension that had size `old`. Its elements repeat to fill that."""

    def resize(tensor):
        changed = tensor.detach()
        for dim, n in enumerate(tensor.shape):
            changed = changed.index_select(dim, torch.arange(new) % n) if n == old else changed
        if changed.is_floating_point() and changed.itemsize > 2:
            # Ties would make some results and gradients a matter of choice.
            changed = changed * (1 - 1e-3 * torch.rand(changed.shape, dtype=changed.dtype))
        return changed.clone().requires_grad_(tensor.requires_grad)

    return attrs.evolve(sample, tensors=[t if i and only_first else resize(t) for i, t in enumerate(sample.tensors)])


def _run(function, sample, mesh, types, backward):
    """The results, the gradients and the collectives of a call."""
    args = [place(tensor, mesh, text) for tensor, text in zip(sample.tensors, types)]
    mesh.manual_seed(SEED)
    results = pytree.tree_map(whole if sample.defined else sl.Sharded.full, function(*args))
    plan = function.plan(*args)
    if backward:
        gradients_flow(results[0], sample)
    gradients = [None if arg.grad is None else whole(arg.grad) for arg in args]
    return results, gradients, plan


def _assert_same(sample, got, results, gradients):
    for number, pair in enumerate(zip(*map(pytree.tree_leaves, (got[0], results)), strict=True)):
        same(*pair, f"result {number}", sample.defined)
    for number, (tensor, *pair) in enumerate(zip(sample.tensors, got[1], gradients or ())):
        if sample.defined:
            same(*(torch.zeros_like(tensor) if g is None else g for g in pair), f"gradient {number}")


def _attempt(function, *args):
    try:
        return function(*args)
    except Exception:
        return None


def compare(function, sample, mesh, types):
    """Returns whether the call ran on a trace with a symbolic size, or None if it cannot run."""
    expected = _attempt(reference, sample)
    backward = bool(expected and expected[1] is not None and sample.defined)
    static = _attempt(_run, sl.shard_fn(sample.function, rng="whole"), sample, mesh, types, backward)
    if static is None:
        assert not _attempt(_run, function, sample, mesh, types, backward), "it runs, but a static trace fails"
        return None
    got = _run(function, sample, mesh, types, backward)
    lists = [[(c.kind, c.axes, c.phase, c.bytes) for c in plan.collectives] for plan in (got[2], static[2])]
    assert lists[0] == lists[1], f"its collectives are {lists[0]}, and those of a static trace {lists[1]}"
    _assert_same(sample, got, *static[:2])
    # Resizing may leave an op's domain, where results are arbitrary. The main sweep judges static traces.
    if expected and _attempt(lambda: _assert_same(sample, static, *expected) or True):
        _assert_same(sample, got, *expected)
    return bool(got[2].symbolic_sizes)


def sweep_sizes(name, count=2, seed=0):
    """An entry's verdict, and what is wrong if anything is."""
    rng, verdict = random.Random(f"{name} {seed}"), UNCHANGED
    with quietly():
        for sample in samples(name, count, seed):
            shape = sample.tensors[0].shape if sample.tensors else ()
            if not (dims := [dim for dim, n in enumerate(shape) if 1 < n < 64]):
                continue
            dim = rng.choice(dims)
            split = rng.choice(["I", f"S({dim})", f"S({dim})", f"S({rng.randrange(len(shape))})"])
            mesh, old = mesh_of(rng.choice([2, 3])), shape[dim]
            types = [f"<a: {split if tensor.shape == shape else 'I'}>" for tensor in sample.tensors]
            function = sl.shard_fn(sample.function, rng="whole")
            # The first two make a symbolic trace. Then come its class, other classes, and other dimensions' sizes.
            sizes = [old, old + 6, old + 12, old + 7, old + 1, old - 1, 2, 1, 0, *shape]
            # PyTorch's own kernels divide by a size of 0 there, which ends the process.
            sizes = [n for n in sizes if n or not any(word in name for word in _FATAL_AT_ZERO)]
            for step, new in enumerate([*dict.fromkeys(sizes), None]):
                torch.manual_seed(step)
                call = resized(sample, old, old + 18, only_first=True) if new is None else resized(sample, old, new)
                try:
                    with mesh:
                        symbolic = compare(function, call, mesh, types)
                except Exception:
                    shapes = [list(tensor.shape) for tensor in call.tensors]
                    return WRONG, f"{sample.label}, {shapes} as {types} on {mesh}\n{traceback.format_exc(-2)}"
                if step == 2 and symbolic is not None and verdict != SYMBOLIC:
                    verdict = SYMBOLIC if symbolic else PINNED
    return verdict, ""


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.ops.sizes", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db, such as topk or 'linalg.*'")
    parser.add_argument("--samples", type=int, default=2, help="samples for each entry")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples, dimensions and types")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    names = collections.defaultdict(list)
    for name in ENTRIES:
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.names or "*"):
            verdict, detail = sweep_sizes(name, options.samples, options.seed)
            names[verdict].append(name)
            if detail:
                print(f"{verdict}: {name}: {detail}", flush=True)
    print(f"Pinned: {', '.join(names[PINNED])}")
    print("; ".join(f"{verdict}: {len(names[verdict])}" for verdict in (SYMBOLIC, PINNED, UNCHANGED, WRONG)))
    return int(bool(names[WRONG]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
