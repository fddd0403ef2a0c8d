"""When a rank dies or raises in mid-step, the others end with an error within the mesh's time-out."""

import os
import pathlib
import time

import pytest
import torch

import shardlang as sl
from tests.ranks import RankError, Ranks
from tests.stacks import stack, stack_inputs

TIMEOUT = 3
ACTIONS = {}


class Fault(torch.autograd.Function):
    """Passes its input on, and runs the action that is set for the phase."""

    @staticmethod
    def forward(ctx, x):
        ACTIONS.get("forward", int)()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ACTIONS.get("backward", int)()
        return gradient


@sl.shard_fn(bucket_mb=0)
def faulty(x: "<dp: V>", weights: "<dp: R>"):
    for weight in weights[:3]:
        x = x @ weight
    return stack(Fault.apply(x), weights[3:])


def step_with_a_fault(phase, how, folder):
    """Rank 1 fails with collectives in flight. Each other rank writes down how its step ended."""
    mesh = sl.Mesh.distributed({"dp": -1}, timeout=60)
    _, args = stack_inputs(mesh, layers=6)
    faulty(*args).backward()
    # Ranks have traced and met by now, so the short time-out covers the step alone.
    mesh = sl.Mesh.distributed({"dp": -1}, timeout=TIMEOUT)
    _, args = stack_inputs(mesh, layers=6)
    faulty.plan(*args)
    torch.distributed.barrier()
    if mesh.rank == 1:
        ACTIONS[phase] = (lambda: os._exit(1)) if how == "dies" else (lambda: 1 / 0)
    start = time.monotonic()
    try:
        faulty(*args).backward()
    except ZeroDivisionError:
        return
    except RuntimeError:
        pathlib.Path(folder, str(mesh.rank)).write_text(str(time.monotonic() - start))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("how", ["dies", "raises"])
def test_the_other_ranks_raise_in_time(phase, how, tmp_path):
    with Ranks(3, grace=30) as pool:
        if how == "dies":
            with pytest.raises(RankError, match="rank 1:\nThe process died"):
                pool.run(step_with_a_fault, phase, how, tmp_path)
        else:
            pool.run(step_with_a_fault, phase, how, tmp_path)
    waits = {path.name: float(path.read_text()) for path in tmp_path.iterdir()}
    # The process group's own time-out is 120 s, so only the mesh's can have ended them.
    assert waits.keys() == {"0", "2"} and max(waits.values()) < 5 * TIMEOUT
