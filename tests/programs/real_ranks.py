"""Runs a program on the simulator and on real ranks, and holds both, and the plan, to each other."""

import math

import torch

import shardlang as sl
from shardlang.testing.pieces import place, scatter
from tests.programs.promise import silently, values
from tests.ranks import counting
from tests.reference import randn

MESHES = [{"dp": 4}, {"dp": 2, "tp": 2}, {"dp": 2, "tp": 2}, {"dp": 1, "tp": 4}, {"dp": 2, "tp": 1, "cp": 2}]


def _cotangents(result, seed):
    mesh, layout = result.mesh, result.spec.layout
    places = [place(layout, coords) for coords in mesh.backend.coords]
    pieces = {at: randn(*shape, seed=hash((seed, at)) % 2**31) for at, shape in zip(places, result.spec.shapes)}
    return scatter(pieces, layout.dual, mesh).shards


def _backward(results):
    seeded = [(y, _cotangents(y, index)) for index, y in enumerate(results) if y.requires_grad]
    torch.autograd.backward([s for y, _ in seeded for s in y.shards], [s for _, seeds in seeded for s in seeds])


def _observe(program, mesh, fn, call, sizes):
    """For each local rank, its results and gradients; the plan; and the calls to torch.distributed."""
    arguments = values(mesh, program.arguments, sizes, call)
    with mesh, silently():
        mesh.manual_seed(call)
        with counting() as calls:
            results = fn(*arguments)
            forward = len(calls)
            _backward(results)
        # The plan of a function that reads values draws what this call drew.
        mesh.manual_seed(call)
        plan = [(c.kind, c.axes, c.phase, c.bytes) for c in fn.plan(*arguments).collectives]
    held = [
        {f"result {i}": y.shards[rank].detach() for i, y in enumerate(results)}
        | {f"gradient of {p.name}": x.shards[rank].grad for p, x in zip(program.parameters, arguments)}
        for rank in range(len(mesh.backend.ranks))
    ]
    return held, plan, [(call, "forward" if index < forward else "backward") for index, call in enumerate(calls)]


def _observe_all(program, mesh, checked):
    """Rank 0 keeps its cache. Each other rank loses its own before some calls, and so traces when the rest do not."""
    function, rank, found = program.function(), mesh.backend.ranks[0], []
    for index, (call, sizes) in enumerate(checked):
        if not index or rank >> (index - 1) & 1:
            fn = sl.shard_fn(function, **program.options)
        found.append(_observe(program, mesh, fn, call, sizes))
    return found


def _on_a_rank(program, checked):
    return _observe_all(program, sl.Mesh.distributed(program.mesh), checked)


def _check_calls(grid, rank, plan, calls):
    def group(axes):
        return tuple(map(grid.rank, grid.members(grid.coords(rank), axes)))

    # A ppermute is one all-to-all with empty parts.
    planned = [(kind.replace("ppermute", "all_to_all"), group(axes), phase) for kind, axes, phase, _ in plan]
    ran = [(call.kind, call.ranks, phase) for call, phase in calls]
    assert ran == planned, f"The calls are not the plan's.\nRank {rank} ran {ran},\nbut planned {planned}."


def _check_bytes(kind, planned, calls):
    """The listener counts elements, so the plan must be right for elements of some size."""
    ways = len(calls[0].ranks)
    share = {"all_reduce": 2 * (ways - 1) / ways, "all_gather": ways - 1, "ppermute": bool(planned)}
    sent = max(call.numel for call in calls) * share.get(kind, (ways - 1) / ways)
    fits = any(math.isclose(planned, sent * itemsize, abs_tol=1) for itemsize in (1, 4, 8, 16))
    assert fits, f"The plan's bytes are not those sent.\nA {kind} of {planned} bytes sent {sent} elements."


def agree(ranks, program):
    """Returns the kinds and phases of the collectives that ran."""
    checked, mesh = program.hold(), sl.Mesh.simulated(program.mesh)
    real = zip(*ranks.run(_on_a_rank, program, checked, timeout=60))
    pairs = zip(_observe_all(program, mesh, checked), real, strict=True)
    return set().union(*(_compare(program, mesh, *pair) for pair in pairs))


def _compare(program, mesh, in_simulator, on_ranks):
    (simulated, simulated_plan, _), (held, plans, calls) = in_simulator, zip(*on_ranks)
    for rank in range(mesh.size):
        torch.testing.assert_close(held[rank][0], simulated[rank], rtol=program.rtol, atol=program.rtol)
        _check_calls(mesh.backend.shape, rank, plans[rank], calls[rank])
    assert simulated_plan in plans, f"The simulator's plan is no rank's.\n{simulated_plan}\n{plans}"
    if all(plan == simulated_plan for plan in plans) and not program.ragged:
        for (kind, _, _, planned), *made in zip(simulated_plan, *calls):
            _check_bytes(kind, planned, [call for call, _ in made])
    return {(kind, phase) for kind, _, phase, _ in simulated_plan}
