"""Steps on 2 real ranks: data parallel beside DistributedDataParallel, and fully sharded beside FSDP2."""

from torch.distributed.device_mesh import init_device_mesh

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import LENGTHS, check, make_work, with_shardlang
from tests.memory import peak_memory


def check_then_measure(args, width, fsdp):
    work = make_work(width, args.device, batch=4)
    if fsdp:
        entries = {"FSDP2": peers.with_fsdp2(work, init_device_mesh(args.device, (2,)))}
    else:
        entries = {"DistributedDataParallel": peers.with_ddp(work)}
    entries["shardlang"] = with_shardlang(work, sl.Mesh.distributed({"dp": 2}), fsdp)
    check(entries, peers.one_device(work))
    steps = {name: entry.step for name, entry in entries.items()}
    times = harness.interleave(steps, args)
    peaks = {name: peak_memory(step) for name, step in steps.items()}
    return harness.table(f"{'fully sharded' if fsdp else 'data parallel'}, 2 real ranks, {work}", times, peaks)


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--widths", type=int, nargs="+", choices=list(LENGTHS), default=[64, 256, 1024])
    args = harness.parse(options, argv)
    for fsdp in (False, True):
        for width in args.widths:
            if report := harness.on_two_ranks(check_then_measure, args, width, fsdp):
                print(report)


if __name__ == "__main__":
    main()
