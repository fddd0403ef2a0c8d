"""A training step on 8 simulated ranks, beside the same step on one device."""

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import check, make_work, with_shardlang

MESHES = {"tp=8": {"tp": 8}, "dp=2, tp=4": {"dp": 2, "tp": 4}}


def contenders(device, width):
    work = make_work(width, device)
    entries = {name: with_shardlang(work, sl.Mesh.simulated(shape, device=device)) for name, shape in MESHES.items()}
    return entries, peers.one_device(work)


def main(argv=None):
    args = harness.parse(harness.parser(__doc__, widths=[1024]), argv)
    rows = []
    for width in args.widths:
        entries, reference = contenders(args.device, width)
        check(entries, reference)
        steps = {"one device": reference.step} | {name: entry.step for name, entry in entries.items()}
        got = harness.Figures(harness.interleave(steps, args))
        rows.append([width, got.duration("one device"), *(got.time(name, "one device") for name in MESHES)])
    print(harness.table(["width", "one device", *(f"simulated `{name}`" for name in MESHES)], rows))


if __name__ == "__main__":
    main()
