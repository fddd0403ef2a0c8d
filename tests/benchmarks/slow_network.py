"""How much communication a step hides: its time on a slow link, over that of the plain step on a free link."""

import math
import statistics
import sys

import attrs

import shardlang as sl
from tests.benchmarks import harness, peers
from tests.benchmarks.link import Link
from tests.benchmarks.work import make_work, with_shardlang

RANKS = 4
LATENCY = 1e-4
PLAIN = "plain"
"""The step that the others are compared with: shardlang's with `overlap=False`, on a free link."""
COLUMNS = {
    "peer": "peer",
    "overlapping-peer": "peer that overlaps",
    "shardlang": "shardlang",
    "chunks": "`overlap_chunks=4`",
}


@attrs.frozen
class Row:
    title: str
    busy: float
    """The time for which the plain step would hold the slow link, as a share of its time on a free one."""
    width: int
    layers: int
    batch: int
    length: int
    fsdp: bool = False
    sequence_parallel: bool = False


ROWS = {
    "fsdp": Row("fully sharded, 16 layers of width 256", 0.6, 256, 16, 8, 128, fsdp=True),
    "tp": Row("tensor parallel, width 1,024, 1,024 tokens", 0.3, 1024, 4, 4, 256),
    "sp": Row("the same, sequence parallel", 0.3, 1024, 4, 4, 256, sequence_parallel=True),
}


def contenders(device, row, columns=tuple(COLUMNS)):
    """The plain step and those of `columns`, and the single-device step that they must equal."""
    work = make_work(row.width, device, row.batch, row.sequence_parallel, row.layers, row.length)
    mesh = sl.Mesh.distributed({"dp" if row.fsdp else "tp": -1}, device=device)
    makers = {
        PLAIN: lambda: with_shardlang(work, mesh, row.fsdp, overlap=False),
        "shardlang": lambda: with_shardlang(work, mesh, row.fsdp),
    }
    if row.fsdp:
        makers["peer"] = lambda: peers.with_fsdp2(work, mesh.device_mesh)
        makers["overlapping-peer"] = lambda: peers.with_fsdp2(work, mesh.device_mesh, prefetch=True)
    else:
        makers["peer"] = lambda: peers.by_hand(work, mesh.device_mesh, matrices=True)
        makers["overlapping-peer"] = lambda: peers.by_hand(work, mesh.device_mesh, matrices=True, overlap=True)
        makers["chunks"] = lambda: with_shardlang(work, mesh, overlap_chunks=4)
    return {name: makers[name]() for name in (PLAIN, *columns) if name in makers}, peers.one_device(work)


def calibrated_rate(link, step, busy):
    """The bytes a second at which `step` holds the link for a share `busy` of its time on a free one."""
    step()
    seconds = []
    for _ in range(3):
        link.calls, link.sent, start = 0, 0.0, link.now()
        step()
        seconds.append(link.now() - start)
    return link.sent / (busy * statistics.median(seconds) - link.calls * LATENCY)


def measure(row, args):
    """The `Figures` of one row, and how long each wait lasted in each contender's last step."""
    waits = {}
    with harness.fake_ranks(RANKS), Link(args.clock).installed() as link:
        steps = {name: entry.step for name, entry in contenders(args.device, row, args.columns)[0].items()}
        slow = calibrated_rate(link, steps[PLAIN], row.busy), LATENCY

        def on_link(name):
            def step():
                link.rate, link.latency = (math.inf, 0.0) if name == PLAIN else slow
                link.waits = waits[name] = []
                steps[name]()

            return step

        return harness.Figures(harness.interleave({name: on_link(name) for name in steps}, args, link.now)), waits


def main(argv=None):
    options = harness.parser(__doc__)
    options.set_defaults(clock="wall")
    options.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    options.add_argument("--columns", nargs="+", choices=list(COLUMNS), default=list(COLUMNS))
    for size in ("layers", "batch", "length"):
        options.add_argument(f"--{size}", type=int, help="in place of the row's own")
    options.add_argument("--waits", action="store_true", help="also print the milliseconds of each wait in a step")
    args = harness.parse(options, argv)
    if args.device != "cpu":
        options.error("the link is a model for the CPU; on a GPU, a wait does not hold up the host")
    sizes = {size: getattr(args, size) for size in ("layers", "batch", "length") if getattr(args, size)}
    lines = []
    for row in (attrs.evolve(ROWS[name], **sizes) for name in args.rows):
        got, waits = measure(row, args)
        cells = [got.time(name, PLAIN) if name in got.times else "" for name in args.columns]
        title = ", ".join([row.title, *(f"but {size}={n}" for size, n in sizes.items())])
        lines.append([title, f"{row.busy:.0%}", got.duration(PLAIN), *cells])
        for name in [name for name in args.columns if name in waits and args.waits]:
            each = " ".join(f"{seconds * 1e3:.0f}" for seconds in waits[name])
            print(f"{row.title}: {name} waited {sum(waits[name]) * 1e3:.0f} ms: {each}", file=sys.stderr)
    print(harness.table([f"{RANKS} ranks", "link busy", "plain step", *map(COLUMNS.get, args.columns)], lines))


if __name__ == "__main__":
    main()
