"""Checks that the stages of a pipeline are about to run the same step, on the same batches."""

from __future__ import annotations

from collections.abc import Sequence

from shardlang.communication.agreement import Intent, Schedule, Step, Whole, digest, is_capturing
from shardlang.communication.checksums import sketch, tolerances
from shardlang.communication.distributed import Distributed
from shardlang.pipelines.microbatch import Microbatch
from shardlang.pipelines.programs import Pipeline

_KEY = digest("sl.accumulate")


def check_step(microbatches: Sequence[Microbatch], pipelines: Sequence[Pipeline], schedule: str) -> None:
    """Compares shapes across stages in every step, because NCCL does not detect a send and receive of unequal size.

    The values of the inputs that all stages take as whole are compared in the 1st, 2nd, 4th step and so on.
    """
    mesh, backend, axis = microbatches[0].mesh, pipelines[0].backend, pipelines[0].axis
    if not (isinstance(backend, Distributed) and mesh.checks) or is_capturing(backend.device):
        return
    group = backend.groups[axis,]
    if group.agreement is None:
        return
    due = group.agreement.schedules.setdefault(_KEY, Schedule(1))
    steps, wholes = [Step(f"a step of {len(microbatches)} microbatches under {schedule}")], {}
    for number, (microbatch, pipeline) in enumerate(zip(microbatches, pipelines)):
        cut, operands = pipeline.cuts[0], microbatch.operands
        sends = ", ".join(f"{m.value.dtype}{list(shape)}" for m, shape in zip(cut.messages, pipeline.shapes[0]))
        kept = f"the loss and {len(cut.results) - 1} other results"
        steps.append(Step(f"microbatch {number}, which sends {sends or 'nothing'} and keeps {kept}"))
        for value, place in zip(cut.inputs, cut.places) if due.unchecked <= 0 or mesh.check_ranks else ():
            if value.layout.kind(axis) in "IR" and not (number and place < operands.start):
                x, name = operands.columns[place][0], f"{operands.labels[place]} in microbatch {number}"
                wholes[name] = Whole([axis], f"{x.dtype}{list(x.shape)}", sketch(x), tolerances(x, due.runs))
    group.check(Intent("sl.accumulate", steps, wholes))
    if due.unchecked <= 0:
        due.passed()
    due.unchecked -= 1
