"""Steps of 8 microbatches over 2 real ranks: `pipeline="pp"` beside stages that are split by hand."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import Contender, copy_layers, make_work

MICROBATCHES = 8
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}
"""PyTorch's class, and the stages of each rank."""


def layers_of(work):
    table = peers.rotary_table(work)
    return nn.Sequential(*(peers.Layer(weights, table) for weights in copy_layers(work)))


def mean_square(x, _=None):
    return x.square().mean() / MICROBATCHES


def by_hand(work, mesh, schedule):
    """The stages are told their shapes, and the step neither scales the gradients nor keeps the outputs."""
    (kind, each), layers, example = SCHEDULES[schedule], layers_of(work), work.x.chunk(MICROBATCHES)[0]
    count, group = each * mesh.size, mesh.device_mesh.get_group()
    size, activation = len(layers) // count, example.detach().requires_grad_()
    stages = [
        pipelining.PipelineStage(
            layers[k * size : (k + 1) * size],
            k,
            count,
            mesh.device,
            activation if k else example,
            activation,
            group=group,
        )
        for k in range(mesh.rank, count, mesh.size)
    ]
    run = kind(stages if each > 1 else stages[0], MICROBATCHES, mean_square, scale_grads=False)
    own = [weight for stage in stages for weight in stage.submod.parameters()]

    def step():
        for weight in own:
            weight.grad = None
        losses = []
        run.step(*[work.x] * (mesh.rank == 0), target=work.x, losses=losses, return_outputs=False)
        total = torch.stack(losses).sum().detach() if losses else work.x.new_empty(())
        dist.broadcast(total, mesh.size - 1, group)
        return total

    def results():
        total = step()
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad.clone() for w in layers.parameters()]
        for gradient in gradients:
            dist.all_reduce(gradient, group=group)
        return [total, *gradients]

    return Contender(step, results)


def with_shardlang(work, mesh, schedule):
    model = sl.parallelize(layers_of(work), mesh=mesh, pipeline={"pp": SCHEDULES[schedule][1] * mesh.size})
    run, batches = sl.accumulate(lambda x: mean_square(model(x)), schedule), work.x.chunk(MICROBATCHES)
    weights = list(model.parameters())

    def step():
        for weight in weights:
            weight.grad = None
        return torch.stack(run(batches)).sum()

    return Contender(step, lambda: [step(), *(weight.grad.full() for weight in weights)])


def contenders(device, width, schedule):
    mesh = sl.Mesh.distributed({"pp": -1}, device=device)
    work = make_work(width, device, batch=MICROBATCHES)
    entries = {"by hand": by_hand(work, mesh, schedule), "shardlang": with_shardlang(work, mesh, schedule)}
    return entries, peers.one_device(work)


def main(argv=None):
    options = harness.parser(__doc__, widths=[64, 256])
    options.add_argument("--schedules", nargs="+", choices=list(SCHEDULES), default=list(SCHEDULES))
    args = harness.parse(options, argv)
    cases = [("real", width, schedule) for schedule in args.schedules for width in args.widths]
    rows = [
        [schedule, width, got.duration("by hand"), got.time("shardlang", "by hand"), got.memory("shardlang", "by hand")]
        for (_, width, schedule), got in harness.compare(contenders, args, cases, ranks=2).items()
    ]
    if rows:
        print(harness.table(["schedule", "width", "by hand", "shardlang", "its memory on the first rank"], rows))


if __name__ == "__main__":
    main()
