"""Steps of 4 microbatches on 2 real ranks: `sl.accumulate` beside the `no_sync` of DDP and of FSDP2."""

import contextlib

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import Contender, copy_layers, leaves, make_work, sharded_loss

MICROBATCHES = 4


def with_pytorch(work, mesh, fsdp):
    table = peers.rotary_table(work)
    model = nn.Sequential(*(peers.Layer(weights, table) for weights in copy_layers(work)))
    if fsdp:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group(), gradient_as_bucket_view=True)
    batches = [x.chunk(dist.get_world_size())[dist.get_rank()] for x in work.x.chunk(MICROBATCHES)]

    def step():
        model.zero_grad()
        losses = []
        for x in batches:
            if fsdp:
                model.set_requires_gradient_sync(x is batches[-1])
            with contextlib.nullcontext() if fsdp or x is batches[-1] else model.no_sync():
                losses.append(model(x).square().mean() / MICROBATCHES)
                losses[-1].backward()
        total = sum(losses).detach()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    whole = DTensor.full_tensor if fsdp else peers.same
    return Contender(step, lambda: [step(), *(whole(weight.grad) for weight in model.parameters())])


def with_shardlang(work, mesh, fsdp, accumulates):
    loss, (layers, _) = sharded_loss(work, mesh, fsdp)
    batches = sl.shard(work.x.chunk(MICROBATCHES), work.config.residual, mesh=mesh)
    run = sl.accumulate(lambda x: loss(layers, x) / MICROBATCHES)

    def step():
        for weight in leaves(layers):
            weight.grad = None
        return sum(run(batches) if accumulates else [run([x])[0] for x in batches])

    return Contender(step, lambda: [step(), *(weight.grad.full() for weight in leaves(layers))])


def contenders(device, width, fsdp):
    mesh = sl.Mesh.distributed({"dp": -1}, device=device)
    work = make_work(width, device, batch=MICROBATCHES * mesh.size)
    entries = {
        "PyTorch": with_pytorch(work, mesh.device_mesh, fsdp),
        "a sum in each backward": with_shardlang(work, mesh, fsdp, accumulates=False),
        "`sl.accumulate`": with_shardlang(work, mesh, fsdp, accumulates=True),
    }
    return entries, peers.one_device(work)


def main(argv=None):
    args = harness.parse(harness.parser(__doc__, widths=[64, 256]), argv)
    cases = [("real", width, fsdp) for fsdp in (False, True) for width in args.widths]
    rows = []
    for (_, width, fsdp), got in harness.compare(contenders, args, cases, ranks=2).items():
        base, *others = got.times
        header = ["peer", "width", "its step", *(title for name in others for title in (name, "its memory"))]
        cells = [cell for name in others for cell in (got.time(name, base), got.memory(name, base))]
        rows.append(["FSDP2" if fsdp else "DDP", width, got.duration(base), *cells])
    if rows:
        print(harness.table(header, rows))


if __name__ == "__main__":
    main()
