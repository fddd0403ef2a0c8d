"""Training steps of a Hugging Face Llama at lengths that keep changing, on the fake process group at tp=2."""

import copy
import gc
import random
import statistics
from unittest import mock

import torch

import shardlang as sl
from shardlang.cache.entry import CacheEntry
from shardlang.tracing.inference.sharding_propagation import forget
from tests.benchmarks import harness
from tests.benchmarks.hugging_face import make_llama, tensor_parallel_types

KINDS = {"tensor": {}, "tensor and sequence": {"model.layers.*": "<tp: S(1)> -> <tp: S(1)>"}}
BATCH, SHORTEST, LONGEST = 2, 8, 256


def measure(model, types, mesh, args):
    """The cells of one row of the table."""
    clock = harness.CLOCKS["wall" if args.device == "cuda" else args.clock]

    def parallel():
        return sl.parallelize(copy.deepcopy(model), types, mesh=mesh)

    def step(module, length):
        ids = torch.randint(model.config.vocab_size, (BATCH, length), device=args.device)
        start = clock()
        module(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
        module.zero_grad()
        if args.device == "cuda":
            torch.cuda.synchronize()
        return clock() - start

    def tracing_time(module, length):
        forget()
        return step(module, length) - step(module, length)

    step(parallel(), SHORTEST)
    gc.collect()
    gc.freeze()
    costs = {"static": [], "symbolic": []}
    for index in range(args.traces):
        static, symbolic = parallel(), parallel()
        step(symbolic, 16)
        costs["static"].append(tracing_time(static, 32 + 2 * index))
        costs["symbolic"].append(tracing_time(symbolic, 32 + 2 * index))
    length = 32 + 2 * index
    repeated = harness.interleave(
        {"static": lambda: step(static, length), "symbolic": lambda: step(symbolic, length)}, args
    )

    module, seen, times = parallel(), set(), {"new": [], "repeated": []}
    with mock.patch.object(CacheEntry, "__init__", autospec=True, side_effect=CacheEntry.__init__) as traces:
        for length in random.Random(0).choices(range(SHORTEST, LONGEST + 1), k=args.lengths):
            before, first = traces.call_count, step(module, length)
            if traces.call_count == before and length not in seen:
                times["new"].append(first)
                times["repeated"].append(step(module, length))
            seen.add(length)
    gc.unfreeze()
    return [
        traces.call_count,
        harness.Figures(times).time("new", "repeated"),
        harness.Figures(repeated).time("symbolic", "static"),
        f"{statistics.median(costs['static']):.2f} s",
        harness.Figures(costs).time("symbolic", "static"),
    ]


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--layers", type=int, default=12)
    options.add_argument("--width", type=int, default=64)
    options.add_argument("--lengths", type=int, default=200, help=f"steps at random lengths up to {LONGEST}")
    options.add_argument("--traces", type=int, default=3, help="times that each kind of trace is timed")
    args = harness.parse(options, argv)
    with harness.fake_ranks(2):
        mesh, model = sl.Mesh.distributed({"tp": 2}, device=args.device), make_llama(args.width, args.layers)
        types = tensor_parallel_types(model)
        rows = [[kind, *measure(model.to(args.device), types | more, mesh, args)] for kind, more in KINDS.items()]
    header = ["parallelism", f"traces for {args.lengths} lengths", "a new length over a repeated one"]
    print(harness.table([*header, "a symbolic step over a static one", "a static trace", "a symbolic trace"], rows))


if __name__ == "__main__":
    main()
