"""The meshes and types that a sample's operands are given."""

import functools
import itertools

import torch

import shardlang as sl


@functools.cache
def mesh_of(*sizes):
    return sl.Mesh.simulated(dict(zip("ab", sizes)))


def _can_be_pending(tensor):
    """Narrower terms could not be made to add up exactly."""
    return tensor.dtype.to_real().itemsize >= 4


def _any_placement(tensor, rng):
    return rng.choice(["I", "R", *["P"] * _can_be_pending(tensor), *[f"S({d})" for d in range(tensor.ndim)] * 2])


def layouts(tensors, rng):
    """Pairs of the sizes of a mesh and a type for each tensor."""

    def one_axis(placements, ways=None):
        return (ways or rng.choice([2, 3, 3, 4]),), [f"<a: {p}>" for p in placements]

    def only(at, placement, ways=None):
        return one_axis([placement if i == at else "I" for i in range(len(tensors))], ways)

    def two_axes():
        types = [[f"{axis}: {_any_placement(t, rng)}" for axis in rng.sample("ab", 2)] for t in tensors]
        return (2, rng.choice([2, 2, 3])), [f"<{', '.join(entries)}>" for entries in types]

    found = [only(0, "I")]
    for at, tensor in enumerate(tensors):
        found += [only(at, f"S({d})") for d in range(tensor.ndim)]
        found += [only(at, "P")] * _can_be_pending(tensor)
    if len(tensors) > 1:
        found += [one_axis(["P" if _can_be_pending(t) else "I" for t in tensors])]
    if not any(t.ndim for t in tensors):
        return found
    if len(tensors) > 1:
        found += [one_axis([f"S({d})" if t.ndim else "I" for t in tensors]) for d in (0, -1)]
    sizes = list(enumerate(tensors[0].shape))
    if short := [(d, n) for d, n in sizes if n < 6]:
        dim, n = rng.choice(short)
        found += [only(0, f"S({dim})", max(n + 1, 2))]
    if even := [d for d, n in sizes if n % 2 == 0]:
        found += [only(0, f"S({rng.choice(even)}, blocks=2)")]
    return [*found, two_axes(), two_axes()]


def place(tensor, mesh, text):
    """`tensor` as a sharded leaf. Its pending terms differ in sign and place, and still add up exactly."""
    if "P" not in text:
        return sl.shard(tensor, text, mesh)
    pending = [axis for axis in mesh.shape if f"{axis}: P" in text]
    pieces = [piece.detach() for piece in sl.shard(tensor, text.replace("P", "I"), mesh).shards]
    for rank, coords in enumerate(coordinates(mesh)):
        for axis in pending:
            piece, ways = pieces[rank], mesh.shape[axis]
            turn = (torch.arange(piece.numel()).view(piece.shape) + coords[axis]) % ways
            doubles = (2 * piece).isfinite()
            first, second = torch.where(doubles, 2 * piece, piece), torch.where(doubles, -piece, 0)
            pieces[rank] = torch.where(turn == 0, first, torch.where(turn == 1, second, 0))
    return sl.from_local([p.requires_grad_(tensor.requires_grad) for p in pieces], text, mesh, shape=tensor.shape)


def coordinates(mesh):
    return [dict(zip(mesh.shape, coords)) for coords in itertools.product(*map(range, mesh.shape.values()))]
