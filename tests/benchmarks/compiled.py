"""One tensor-parallel training step at tp=2 with `compile=True`, beside DTensor under `torch.compile`."""

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.work import make_work, with_shardlang


def contenders(device, width):
    work, mesh = make_work(width, device), sl.Mesh.distributed({"tp": -1}, device=device)
    entries = {
        "DTensor": peers.with_dtensor(work, mesh.device_mesh, compile=True),
        "shardlang": with_shardlang(work, mesh, compile=True),
    }
    return entries, peers.one_device(work)


def main(argv=None):
    args = harness.parse(harness.parser(__doc__, widths=[64, 256]), argv)
    # Compiled kernels allocate where `peak_memory` cannot see it.
    found = harness.compare(contenders, args, [("fake", width) for width in args.widths], ranks=2, memory=False)
    rows = [[*case, got.duration("DTensor"), got.time("shardlang", "DTensor")] for case, got in found.items()]
    print(harness.table(["process group", "width", "DTensor, compiled", "shardlang, compiled"], rows))


if __name__ == "__main__":
    main()
