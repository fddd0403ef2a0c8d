"""The time to trace and plan a 70B-parameter Llama on an abstract mesh, by depth and by number of ranks."""

import statistics

import attrs
import torch
from torch.utils._pytree import tree_map

import shardlang as sl
from shardlang.examples import llama
from tests.benchmarks import harness

TP, LENGTH = 8, 4096


def split_by_width(types):
    """`dp` takes the width: split 2,048 ways, the 128 rows that `tp` leaves of a key's weight need padding."""
    column = llama.FSDP_STORAGE["column"]
    return tree_map(lambda type: "<tp: S(0), dp: S(1)>" if type == column else type, types)


def planner(layers, dp, **options):
    """A function that plans the loss of one sequence a rank, with FSDP and tp=8, as a new `shard_fn` each time."""
    config, mesh = attrs.evolve(llama.LLAMA_70B, layers=layers), sl.Mesh.abstract({"dp": dp, "tp": TP})
    whole = llama.init(config, dtype=torch.bfloat16, device="meta")
    params = sl.shard(whole, split_by_width(llama.storage_types(config)), mesh=mesh)
    tokens = sl.shard(torch.empty(dp, LENGTH, dtype=torch.long, device="meta"), llama.BATCH, mesh=mesh)

    def plan():
        @sl.shard_fn(**options)
        def loss(params, tokens):
            return llama.loss(params, tokens, tokens, config)

        return loss.plan(params, tokens)

    return plan


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--layers", type=int, default=80, help="the greatest depth")
    options.set_defaults(rounds=3)
    args = harness.parse(options, argv)
    cases = [(args.layers, 2048), (args.layers, 8), (max(1, args.layers // 2), 2048)]
    steps = {case: planner(*case) for case in cases}
    got, rows = harness.Figures(harness.interleave(steps, args)), []
    for case, plan in steps.items():
        per_op = statistics.median(got.times[case]) / len(plan().graph.nodes)
        rows.append([case[0], case[1] * TP, got.duration(case), f"{per_op * 1e3:.2f} ms", got.time(case, cases[0])])
    print(harness.table(["layers", "ranks", "time", "time for each op", "ratio to the first row"], rows))


if __name__ == "__main__":
    main()
