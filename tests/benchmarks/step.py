"""One tensor-parallel training step at tp=2, beside hand-written collectives and beside DTensor."""

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import make_work, with_shardlang


def contenders(device, width, sequence_parallel):
    work = make_work(width, device, sequence_parallel=sequence_parallel)
    mesh = sl.Mesh.distributed({"tp": -1}, device=device)
    entries = {
        "hand-written": peers.by_hand(work, mesh.device_mesh, matrices=True),
        "shardlang": with_shardlang(work, mesh),
        "hand-written, 3-D": peers.by_hand(work, mesh.device_mesh),
        "DTensor": peers.with_dtensor(work, mesh.device_mesh),
    }
    return entries, peers.one_device(work)


def main(argv=None):
    options = harness.parser(__doc__, widths=[64, 256, 1024])
    options.add_argument("--sequence-parallel", action="store_true")
    args = harness.parse(options, argv)
    cases = [(group, width, args.sequence_parallel) for group in ("fake", "real") for width in args.widths]
    # On a CPU, that row takes longer than the rest together, and shows only the kernels' time.
    cases = [case for case in cases if (args.device, *case[:2]) != ("cpu", "real", 1024)]
    base, others = "hand-written", ["shardlang", "hand-written, 3-D", "DTensor"]
    rows = [
        [group, width, got.duration(base), *(got.time(name, base) for name in others), got.memory("shardlang", base)]
        for (group, width, _), got in harness.compare(contenders, args, cases, ranks=2).items()
    ]
    print(harness.table(["process group", "width", base, *others, "shardlang's memory"], rows))


if __name__ == "__main__":
    main()
