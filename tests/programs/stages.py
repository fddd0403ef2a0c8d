"""Runs a program with stages as a plain call and as a pipeline, and holds the pipeline and real ranks to the call."""

import torch

import shardlang as sl
from tests.programs.promise import silently, values

CALLS = [{"pp": 2}, {"pp": 3}, {"pp": 4}, {"pp": 2, "tp": 2}, {"dp": 2, "pp": 2}, {"pp": 1, "tp": 4}]
"""With an axis `pp`, a value may be `At` any stage along any axis."""
PIPELINES = [{"stage": 2}, {"stage": 4}, {"stage": 2, "tp": 2}, {"dp": 2, "stage": 2}]
"""Along an axis `stage`, values are `I` or `At` a stage that only grows, so that most programs can be cut."""
SCHEDULES = ("1f1b", "gpipe", "zero-bubble")
_NO_PIPELINE = (
    "a pipeline only sends forward",
    "needs all stages at once",
    "has no gradient",
    "which reads values",
    "does not come from it",
)


def _observe(program, mesh, schedule):
    """Each local rank's losses and gradients after three microbatches, which share all arguments but the first."""
    fn, shared = sl.shard_fn(program.function(), **program.options), values(mesh, program.arguments)
    firsts = [values(mesh, program.arguments, call=call)[0] for call in range(3)]

    def loss(first):
        return sum(y.sin().sum() for y in fn(first, *shared[1:]) if y.is_floating_point())

    with mesh, silently():
        mesh.manual_seed(0)
        if schedule is None:
            losses = [(each := loss(first), each.backward())[0].detach() for first in firsts]
        else:
            losses = sl.accumulate(loss, schedule)(firsts)
    losses = [x if not isinstance(x, sl.Sharded) or x.spec.layout.axes("V") else x.full() for x in losses]
    return [
        [x.shards[rank] if isinstance(x, sl.Sharded) else x for x in losses]
        + [None if x.grad is None else x.grad.shards[rank] for x in (*firsts, *shared[1:])]
        for rank in range(len(mesh.backend.ranks))
    ]


def _on_a_rank(program, schedule):
    return _observe(program, sl.Mesh.distributed(program.mesh), schedule)[0]


def hold(program, ranks=None):
    """Returns whether the program ran as a pipeline."""
    program.hold()
    mesh, tolerances = sl.Mesh.simulated(program.mesh), {"rtol": program.rtol, "atol": program.rtol, "equal_nan": True}
    with mesh, silently():
        results = sl.shard_fn(program.function(), **program.options)(*values(mesh, program.arguments))
    if not program.arguments or not any(y.requires_grad for y in results):
        return False
    expected, schedule = _observe(program, mesh, None), None
    if "stage" in program.mesh:
        try:
            found = _observe(program, mesh, schedule := SCHEDULES[len(program.source) % 3])
        except sl.ShardTypeError as error:
            if not any(words in str(error) for words in _NO_PIPELINE):
                raise
            return False
        torch.testing.assert_close(found, expected, **tolerances)
    if ranks and mesh.size == ranks.size:
        torch.testing.assert_close(ranks.run(_on_a_rank, program, schedule, timeout=60), expected, **tolerances)
    return schedule is not None
