"""The time added to one op by a cached call, and by a `Sharded` outside any function, beside what DTensor adds."""

import functools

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
        mesh, rows = sl.Mesh.distributed({"tp": 2}, device=args.device), []
        for gradient in (False, True):
            whole = torch.randn(8, 8, device=args.device, requires_grad=gradient)
            local = whole.detach()[:4].clone().requires_grad_(gradient)
            sharded = sl.shard(whole, "<tp: S(0)>", mesh=mesh)
            dtensor = distribute_tensor(whole, mesh.device_mesh, [Shard(0)], src_data_rank=None)
            steps = {
                "DTensor": functools.partial(torch.relu, dtensor),
                "cached call": functools.partial(relu, sharded),
                "op": functools.partial(torch.relu, sharded),
                "plain": functools.partial(torch.relu, local),
            }
            got = [steps["DTensor"]().to_local(), steps["cached call"]().local, steps["op"]().local]
            torch.testing.assert_close(got, [local.relu()] * 3)
            times = harness.interleave(steps, args)
            plain = times.pop("plain")
            added = harness.Figures({name: [a - b for a, b in zip(spent, plain)] for name, spent in times.items()})
            ratios = added.time("cached call", "DTensor"), added.time("op", "DTensor")
            rows.append(["with a gradient" if gradient else "without a gradient", added.duration("DTensor"), *ratios])
    print(harness.table(["time added to one `relu`", "DTensor", "a cached `shard_fn`", "an op on a `Sharded`"], rows))


if __name__ == "__main__":
    main()
