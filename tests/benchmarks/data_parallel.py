"""Steps on 2 real ranks: data parallel beside DistributedDataParallel, or fully sharded beside FSDP2."""

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import make_work, with_shardlang


def contenders(device, width, fsdp):
    work, mesh = make_work(width, device, batch=4), sl.Mesh.distributed({"dp": -1}, device=device)
    if fsdp:
        entries = {
            "FSDP2": peers.with_fsdp2(work, mesh.device_mesh),
            # FSDP2 overlaps through streams, which do nothing on a CPU. There, this is the like-for-like contender.
            "shardlang, `overlap=False`": with_shardlang(work, mesh, fsdp, overlap=False),
        }
    else:
        entries = {"`DistributedDataParallel`": peers.with_ddp(work, mesh.device_mesh)}
    return entries | {"shardlang": with_shardlang(work, mesh, fsdp)}, peers.one_device(work)


def main(argv=None):
    options = harness.parser(__doc__, widths=[64, 256, 1024])
    options.add_argument("--fsdp", action="store_true", help="shard the weights too")
    args = harness.parse(options, argv)
    found = harness.compare(contenders, args, [("real", width, args.fsdp) for width in args.widths], ranks=2)
    rows = []
    for (_, width, _), got in found.items():
        base, *others = got.times
        header = ["width", base, *(title for name in others for title in (name, "its memory"))]
        cells = [cell for name in others for cell in (got.time(name, base), got.memory(name, base))]
        rows.append([width, got.duration(base), *cells])
    if rows:
        print(harness.table(header, rows))


if __name__ == "__main__":
    main()
