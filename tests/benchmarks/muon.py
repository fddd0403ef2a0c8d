"""One step of `sl.Muon` on a decoder's matrices, beside `torch.optim.Muon` on `Sharded` values and on DTensors."""

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardlang as sl
from shardlang.examples import llama
from tests.benchmarks import harness
from tests.benchmarks.work import make_work
from tests.ranks import Ranks, counting

RANKS = 4
LAYOUTS = {
    "FSDP, `dp=4`": ({"dp": 4}, True),
    "FSDP, `dp=2, tp=2`": ({"dp": 2, "tp": 2}, True),
    "replicated, `dp=4`": ({"dp": 4}, False),
}
OURS, ON_SHARDED, ON_DTENSORS = "`sl.Muon`", "PyTorch's on `Sharded`", "PyTorch's on DTensors"
# For each element that a rank hands over, how many it sends around a ring of `n`. What an all-to-all keeps counts too.
_SENT = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: n - 1,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: 1,
}


class Products(TorchDispatchMode):
    """Adds up the floating-point operations of the matrix products on this rank's own tensors."""

    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on local tensors
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and not types and not args[0].is_meta:
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        return op(*args, **(kwargs or {}))


def optimizers(device, width, layout, layers):
    """An optimiser for each contender, and one for a single device. Their parameters have equal gradients."""
    (shape, fsdp), work = LAYOUTS[layout], make_work(width, device, layers=layers)
    mesh, types = sl.Mesh.distributed(shape, device=device), llama.storage_types(work.config, fsdp)["layers"]
    matrices = [(w.detach(), t[name]) for t, own in zip(types, work.layers) for name, w in own.items() if w.ndim == 2]

    def optimizer(kind, place):
        parameters = [torch.nn.Parameter(place(weight, wanted)) for weight, wanted in matrices]
        for parameter, (weight, wanted) in zip(parameters, matrices):
            parameter.grad = place(weight.flip(0), wanted)
        return kind(parameters, lr=0.02)

    def sharded(x, wanted):
        return sl.shard(x, wanted, mesh)

    found = {
        OURS: optimizer(sl.Muon, sharded),
        ON_SHARDED: optimizer(torch.optim.Muon, sharded),
        ON_DTENSORS: optimizer(torch.optim.Muon, lambda x, wanted: sl.to_dtensor(sharded(x, wanted))),
    }
    return found, optimizer(torch.optim.Muon, lambda x, _: x.clone())


def check(found, reference):
    """Raises unless a step of each contender changes the parameters as one device's does."""

    def change(optimizer):
        def whole():
            return torch.cat([getattr(x, "full_tensor", x.clone)().detach().flatten() for x in parameters])

        parameters = optimizer.param_groups[0]["params"]
        before = whole()
        optimizer.step()
        return whole() - before

    expected = change(reference)
    for name, optimizer in found.items():
        error = (change(optimizer) - expected).norm() / expected.norm()
        # The peers sum products of bfloat16 in another order.
        assert error < (1e-5 if name == OURS else 0.1), f"{name} differs from one device by {error:.1e}"


def count(optimizer):
    """The elements that this rank sends in a step, and its floating-point operations."""
    with counting() as calls, Products() as products:
        optimizer.step()
    return sum(call.numel * _SENT[call.kind](len(call.ranks)) for call in calls), products.flops


def timed(found, args):
    return harness.Figures(harness.interleave({name: optimizer.step for name, optimizer in found.items()}, args))


def on_real_ranks(args, width, layout):
    # The peers make a dozen collectives for each matrix, which takes Gloo long.
    found, reference = optimizers(args.device, width, layout, layers=1)
    check(found, reference)
    return timed(found, args)


def on_fake_ranks(args, width, layout):
    """The first rank's times, and the busiest rank's traffic and work, each over its share."""
    with harness.fake_ranks(RANKS):
        found, reference = optimizers(args.device, width, layout, layers=4)
        times, counts = timed(found, args), {name: count(optimizer) for name, optimizer in found.items()}
        shares = sum(x.local.numel() for x in found[OURS].param_groups[0]["params"]), count(reference)[1] / RANKS
    # The peers give every rank the same.
    for rank in range(1, RANKS):
        with harness.fake_ranks(RANKS, rank):
            counts[OURS] = tuple(map(max, counts[OURS], count(optimizers(args.device, width, layout, 4)[0][OURS])))
    return times, {name: [f"{n / share:.2f}" for n, share in zip(own, shares)] for name, own in counts.items()}


def main(argv=None):
    # A CPU without bfloat16 instructions takes several seconds for one step at width 256.
    args = harness.parse(harness.parser(__doc__, widths=[64]), argv)
    cases, rows = [(width, layout) for width in args.widths for layout in LAYOUTS], []
    with Ranks(RANKS, "nccl" if args.device == "cuda" else "gloo") as pool:
        real = {case: pool.run(on_real_ranks, args, *case, timeout=3600)[0] for case in cases}
    for case in cases:
        fake, counts = on_fake_ranks(args, *case)
        for name in counts:
            times = [got.duration(name) if name == OURS else got.time(name, OURS) for got in (fake, real[case])]
            rows.append([*case, name, *counts[name], *times])
    print(harness.table(["width", "matrices", "optimiser", "sent", "work", "fake group", "real group"], rows))


if __name__ == "__main__":
    main()
