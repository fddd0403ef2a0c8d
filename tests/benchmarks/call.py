"""The time that a cached call with one tensor adds to its op, beside the time that DTensor adds."""

import torch
from torch.distributed.tensor import Shard, distribute_tensor

import shardlang as sl
from tests.benchmarks import harness


@sl.shard_fn
def relu(x: "<tp: S(0)>") -> "<tp: S(0)>":
    return torch.relu(x)


def main(argv=None):
    options = harness.parser(__doc__)
    options.set_defaults(seconds=2)
    args = harness.parse(options, argv)
    with harness.fake_ranks(2):
        whole = torch.randn(8, 8, device=args.device)
        local = whole[:4].clone()
        mesh = sl.Mesh.distributed({"tp": 2}, device=args.device)
        sharded = sl.shard(whole, "<tp: S(0)>", mesh=mesh)
        dtensor = distribute_tensor(whole, mesh.device_mesh, [Shard(0)], src_data_rank=None)
        torch.testing.assert_close([relu(sharded).local, torch.relu(dtensor).to_local()], [local.relu()] * 2)
        steps = {
            "DTensor": lambda: torch.relu(dtensor),
            "shardlang": lambda: relu(sharded),
            "plain": lambda: torch.relu(local),
        }
        times = harness.interleave(steps, args)
    plain = times.pop("plain")
    added = harness.Figures({name: [a - b for a, b in zip(seconds, plain)] for name, seconds in times.items()})
    row = ["time added to one `relu`", added.duration("DTensor"), added.time("shardlang", "DTensor")]
    print(harness.table(["", "DTensor", "shardlang"], [row]))


if __name__ == "__main__":
    main()
