"""A training step on 8 simulated ranks, beside the same step on one device."""

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import LENGTHS, check, make_work, with_shardlang

MESHES = {"tp=8": {"tp": 8}, "dp=2, tp=4": {"dp": 2, "tp": 4}}


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--widths", type=int, nargs="+", choices=list(LENGTHS), default=[1024])
    args = harness.parse(options, argv)
    for width in args.widths:
        work = make_work(width, args.device)
        reference = peers.one_device(work)
        entries = {
            f"simulated {name}": with_shardlang(work, sl.Mesh.simulated(shape, device=args.device))
            for name, shape in MESHES.items()
        }
        check(entries, reference)
        steps = {"one device": reference.step} | {name: entry.step for name, entry in entries.items()}
        print(harness.table(f"simulator, {work}", harness.interleave(steps, args)))


if __name__ == "__main__":
    main()
