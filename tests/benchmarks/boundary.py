"""The time to import and export one tensor, beside DTensor's own `to_local` and `from_local`."""

import functools

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardlang as sl
from tests.benchmarks import harness


def by_dtensor(dt):
    return DTensor.from_local(dt.to_local(), dt.device_mesh, dt.placements, shape=dt.shape, stride=dt.stride())


def by_dtensor_without_shape(dt):
    """Right only on even shards."""
    return DTensor.from_local(dt.to_local(), dt.device_mesh, dt.placements)


def by_shardlang(dt):
    return sl.to_dtensor(sl.from_dtensor(dt))


@sl.shard_fn
def identity(x):
    return x


def with_backward(trip, dt, gradient):
    return torch.autograd.grad(trip(dt), dt, gradient)[0]


def main(argv=None):
    options = harness.parser(__doc__)
    options.set_defaults(seconds=2)
    args = harness.parse(options, argv)
    trips = {
        "DTensor": by_dtensor,
        "DTensor, without `shape=`": by_dtensor_without_shape,
        "shardlang": by_shardlang,
        "a whole `shard_fn` call": identity,
    }
    with harness.fake_ranks(4):
        device_mesh = init_device_mesh(args.device, (2, 2), mesh_dim_names=("dp", "tp"))
        whole = torch.randn(8, 8, device=args.device)
        frozen = distribute_tensor(whole, device_mesh, [Replicate(), Shard(0)], src_data_rank=None)
        trained = frozen.detach().requires_grad_()
        cases = {
            "no gradient": lambda trip: trip(frozen),
            "forward": lambda trip: trip(trained),
            "forward and backward": lambda trip: with_backward(trip, trained, frozen),
        }
        rows, others = [], list(trips)[1:]
        for title, case in cases.items():
            steps = {name: functools.partial(case, trip) for name, trip in trips.items()}
            for step in steps.values():
                assert step().placements == frozen.placements and step().to_local().equal(frozen.to_local())
            got = harness.Figures(harness.interleave(steps, args))
            rows.append([title, got.duration("DTensor"), *(got.time(name, "DTensor") for name in others)])
    print(harness.table(["", *trips], rows))


if __name__ == "__main__":
    main()
