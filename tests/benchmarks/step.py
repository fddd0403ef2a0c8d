"""One tensor-parallel training step at tp=2, beside hand-written collectives and beside DTensor."""

from torch.distributed.device_mesh import init_device_mesh

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import LENGTHS, check, make_work, with_shardlang
from tests.memory import peak_memory


def contenders(args, width):
    work = make_work(width, args.device, sequence_parallel=args.sequence_parallel)
    # All share one process group. Each Gloo group has threads of its own, and those of two are not scheduled alike.
    device_mesh = init_device_mesh(args.device, (2,), mesh_dim_names=("tp",))
    mesh = sl.Mesh.from_device_mesh(device_mesh)
    if args.compile:
        return work, {
            "DTensor, compiled": peers.with_dtensor(work, device_mesh, compile=True),
            "shardlang, compiled": with_shardlang(work, mesh, compile=True),
        }
    return work, {
        "hand-written": peers.by_hand(work),
        "shardlang": with_shardlang(work, mesh),
        "DTensor": peers.with_dtensor(work, device_mesh),
    }


def measure(args, work, entries, where):
    steps = {name: entry.step for name, entry in entries.items()}
    times = harness.interleave(steps, args)
    # Compiled kernels allocate out of the dispatcher's sight.
    peaks = None if args.compile else {name: peak_memory(step) for name, step in steps.items()}
    kind = "sequence parallel" if args.sequence_parallel else "tensor parallel"
    return harness.table(f"{kind}, {where}, {work}", times, peaks)


def check_then_measure(args, width):
    work, entries = contenders(args, width)
    check(entries, peers.one_device(work))
    return measure(args, work, entries, "2 real ranks") if "real" in args.ranks else None


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--widths", type=int, nargs="+", choices=list(LENGTHS), default=[64, 256, 1024])
    options.add_argument("--ranks", nargs="+", choices=["fake", "real"], default=["fake", "real"])
    options.add_argument("--sequence-parallel", action="store_true")
    options.add_argument("--compile", action="store_true", help="compare the two under torch.compile")
    args = harness.parse(options, argv)
    for width in args.widths:
        # A fake group moves no data, so the results are checked on real ranks whichever are timed.
        if report := harness.on_two_ranks(check_then_measure, args, width):
            print(report)
        if "fake" in args.ranks:
            with harness.fake_ranks(2):
                print(measure(args, *contenders(args, width), "fake process group"))


if __name__ == "__main__":
    main()
