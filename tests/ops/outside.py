"""Sweeps PyTorch's `op_db` on `Sharded` values outside any `shard_fn`: each op, its in-place form, and its aliasing."""

import argparse
import collections
import fnmatch
import random
import sys
import traceback

import attrs
import torch
from torch.utils import _pytree as pytree
from tqdm import tqdm

import shardlang as sl
from tests.ops.layouts import layouts, mesh_of, place
from tests.ops.samples import DTYPES, ENTRIES, SEED, quietly, samples
from tests.ops.sweep import CRASHED, REFUSED, WRONG, gradients_flow, reference, same, whole

RIGHT = "right"
VERDICTS = (RIGHT, REFUSED, CRASHED, WRONG)


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_random(sample):
    reference(sample)
    return not torch.get_rng_state().equal(torch.manual_seed(SEED).get_state())


def _check_values(sample, mesh, types, comparable):
    """Random numbers match one device only in distribution, so their replicas and shapes are checked alone."""
    args = [place(tensor, mesh, text) for tensor, text in zip(sample.tensors, types)]
    # Terms over two axes may add up to a neighbouring float, which an op such as a hash tells apart.
    sample = attrs.evolve(sample, tensors=[x.detach().full().requires_grad_(x.requires_grad) for x in args])
    results, gradients = reference(sample)
    got = pytree.tree_map_only(sl.Sharded, whole if sample.defined else sl.Sharded.full, sample.function(*args))
    for number, (a, b) in enumerate(zip(pytree.tree_leaves(got), pytree.tree_leaves(results), strict=True)):
        same(a, b, f"result {number}", comparable)
        assert getattr(a, "requires_grad", False) == getattr(b, "requires_grad", False), f"requires_grad of {number}"
    if gradients is not None and comparable:
        gradients_flow(got[0], sample)
        for number, (arg, tensor, wanted) in enumerate(zip(args, sample.tensors, gradients)):
            if tensor.requires_grad:
                found = [torch.zeros_like(tensor) if g is None else whole(g) for g in (arg.grad, wanted)]
                same(*found, f"gradient {number}")


def _check_aliasing(sample, mesh, types):
    """A write to an operand must show in a result, and the reverse, exactly where it does on one device."""

    def run(args):
        results = _tensors(sample.function(*args))
        for x in args:
            x.copy_(torch.ones_like(x))
        seen = [result.clone() for result in results]
        for result in results:
            result.zero_()
        return [*seen, *args]

    try:
        expected = run([tensor.detach().clone() for tensor in sample.tensors])
    except RuntimeError:  # as for an expanded result, which cannot be written
        return
    got = run([place(tensor.detach(), mesh, text) for tensor, text in zip(sample.tensors, types)])
    for number, (a, b) in enumerate(zip(got, expected, strict=True)):
        same(whole(a), b, f"after writes, tensor {number}")


def sweep(name, count=2, seed=0, most=4):
    """An entry's worst verdict with its details, and the number of runs. None if it has no sample."""
    rng, problems, runs = random.Random(f"{name} {seed}"), {}, 0
    with quietly():
        chosen = [*samples(name, count, seed, DTYPES), *samples(name, 1, seed, DTYPES, in_place=True)]
        for sample in (sample for sample in chosen if sample.tensors):
            first, *others = layouts(sample.tensors, rng)
            comparable = sample.defined and not _is_random(sample)
            for number, (sizes, types) in enumerate([first, *rng.sample(others, min(most, len(others)))]):
                runs += 1
                where = f"{sample.label}, shapes {[list(t.shape) for t in sample.tensors]} as {types} on {list(sizes)}"
                try:
                    _check_values(sample, mesh_of(*sizes), types, comparable)
                    if comparable and number < 2:
                        _check_aliasing(sample, mesh_of(*sizes), types)
                except sl.ShardTypeError as error:
                    problems.setdefault(REFUSED, f"{str(error).splitlines()[0]}\n{where}")
                except AssertionError as error:
                    problems.setdefault(WRONG, f"{error}\n{where}")
                except Exception:
                    problems.setdefault(CRASHED, f"{traceback.format_exc(-3)}{where}")
    verdict = max(problems, key=VERDICTS.index, default=RIGHT)
    return (verdict, problems.get(verdict, ""), runs) if runs else None


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.ops.outside", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db, such as topk or 'linalg.*'")
    parser.add_argument("--samples", type=int, default=2, help="samples for each entry")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and the meshes")
    options = parser.parse_args(arguments)
    names = [name for name in ENTRIES if any(fnmatch.fnmatch(name, pattern) for pattern in options.names or "*")]
    if not names:
        parser.error("no entry of op_db matches")
    torch.set_num_threads(1)
    counts, runs = collections.Counter(), 0
    for name in tqdm(names, unit="entry", leave=False, disable=None):
        if (outcome := sweep(name, options.samples, options.seed)) is not None:
            counts[outcome[0]] += 1
            runs += outcome[2]
            if outcome[0] != RIGHT:
                tqdm.write("\n    ".join([f"{outcome[0]}: {name}", *outcome[1].splitlines()]))
    print(f"{counts.total()} entries in {runs:,} runs:", ", ".join(f"{counts[v]} {v}" for v in VERDICTS))
    return int(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
