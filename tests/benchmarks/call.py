"""The time that a cached call with one tensor adds to its op, beside the time that DTensor adds."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardlang as sl
from tests.benchmarks import harness


@sl.shard_fn
def relu(x: "<tp: S(0)>") -> "<tp: S(0)>":
    return torch.relu(x)


def main(argv=None):
    args = harness.parse(harness.parser(__doc__), argv)
    with harness.fake_ranks(2):
        whole = torch.randn(8, 8, device=args.device)
        local = whole[:4].clone()
        sharded = sl.shard(whole, "<tp: S(0)>", mesh=sl.Mesh.distributed({"tp": 2}))
        dtensor = distribute_tensor(whole, init_device_mesh(args.device, (2,)), [Shard(0)], src_data_rank=None)
        torch.testing.assert_close([relu(sharded).local, torch.relu(dtensor).to_local()], [local.relu()] * 2)
        steps = {
            "DTensor": lambda: torch.relu(dtensor),
            "shardlang": lambda: relu(sharded),
            "plain": lambda: torch.relu(local),
        }
        times = harness.interleave(steps, args)
    plain = times.pop("plain")
    added = {name: [a - b for a, b in zip(seconds, plain)] for name, seconds in times.items()}
    print(harness.table(f"time added to one relu, fake process group, on {args.device}", added))


if __name__ == "__main__":
    main()
