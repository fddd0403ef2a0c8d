"""Forward and backward through one mixture-of-experts layer, beside dropless dispatchers that are written by hand."""

import functools
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import shardlang as sl
from tests.benchmarks import harness
from tests.benchmarks.work import Contender, check, training_step
from tests.memory import peak_memory
from tests.ranks import Ranks

RANKS, EXPERTS, CHOICES = 2, 8, 2
TOKENS = {64: 64, 256: 512, 1024: 512, 4096: 8192}
"""For each width, those of one rank."""
OURS, INDEXING, TUNED = "`sl.route`", "by hand, with indexing", "by hand, tuned"


def experts(rows, counts, up, down):
    offsets = counts.cumsum(0, dtype=torch.int32)
    gate, value = F.grouped_mm(rows, up, offs=offsets).chunk(2, -1)
    return F.grouped_mm(F.silu(gate) * value, down, offs=offsets)


def choose(x, router):
    return (x @ router).softmax(-1).topk(CHOICES)


def layer(x, router, up, down):
    gates, choices = choose(x, router)
    return sl.route(experts, x, choices, up, down, gates=gates)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.sizes = received, sent
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.sizes), None, None


class Permute(torch.autograd.Function):
    """Its backward is a gather, where that of indexing adds into zeros."""

    @staticmethod
    def forward(ctx, rows, order, inverse):
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.index_select(0, ctx.inverse), None, None


def inverse_of(order):
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def by_hand(tuned, x, router, up, down):
    """Sort, counts, all-to-all, grouped matmul and back, with one read of the counts. No buffer outlives its use."""
    permute = Permute.apply if tuned else lambda rows, order, _: rows.index_select(0, order)
    gates, choices = choose(x, router)
    keys = choices.flatten()
    order, counts = keys.argsort(stable=True), keys.new_zeros(EXPERTS).scatter_add_(0, keys, torch.ones_like(keys))
    theirs = torch.empty_like(counts)
    dist.all_to_all_single(theirs, counts)
    sent, received = torch.stack([counts, theirs]).view(2, RANKS, -1).sum(2).tolist()
    owners = torch.arange(len(up), device=x.device).repeat(RANKS).repeat_interleave(theirs, output_size=sum(received))
    by_expert = owners.argsort(stable=True)
    by_sender = inverse_of(by_expert)
    rows = AllToAll.apply(x.index_select(0, order // CHOICES), sent, received)
    rows = permute(rows, by_expert, by_sender)
    rows = experts(rows, theirs.view(RANKS, -1).sum(0), up, down)
    rows = permute(rows, by_sender, by_expert)
    rows = AllToAll.apply(rows, received, sent)
    if not tuned:
        return torch.zeros_like(x).index_add_(0, order // CHOICES, rows * gates.flatten()[order, None])
    rows = permute(rows, inverse_of(order), order).view(len(x), CHOICES, -1)
    return (rows * gates[..., None]).sum(1)


def contenders(device, width):
    """Those on this rank, and one device's, whose results are cut to this rank's share."""
    mesh, rank = sl.Mesh.distributed({"ep": RANKS}, device=device), dist.get_rank()
    dtype, generator = torch.bfloat16 if device == "cuda" else torch.float32, torch.Generator().manual_seed(0)
    shapes = (RANKS * TOKENS[width], width), (width, EXPERTS), (EXPERTS, width, width), (EXPERTS, width // 2, width)
    whole = [torch.randn(shape, generator=generator).to(mesh.device, dtype) for shape in shapes]
    whole[1:] = [weight / width**0.5 for weight in whole[1:]]
    types = ["<ep: S(0)>", "<ep: I>", "<ep: S(0)>", "<ep: S(0)>"]

    def own(x, index):
        return x if index == 1 else x.chunk(RANKS)[rank]

    def contender(forward, leaves, finish=lambda: None, cut=lambda x, _: x):
        def loss():
            return forward().square().sum()

        def results():
            step()
            with torch.no_grad():
                return [cut(forward(), 0), *(cut(leaf.grad, index) for index, leaf in enumerate(leaves))]

        return Contender(step := training_step(loss, leaves, finish), results)

    sharded = [sl.shard(x.clone().requires_grad_(), wanted, mesh) for x, wanted in zip(whole, types)]
    fn = sl.shard_fn(layer, in_types=types)
    found = {OURS: contender(lambda: fn(*sharded).local, [x.local for x in sharded])}
    for name in (INDEXING, TUNED):
        local = [own(x, index).clone().requires_grad_() for index, x in enumerate(whole)]
        forward = functools.partial(by_hand, name == TUNED, *local)
        found[name] = contender(forward, local, lambda router=local[1]: dist.all_reduce(router.grad))
    leaves = [x.requires_grad_() for x in whole]

    def one_device():
        gates, choices = choose(*leaves[:2])
        everything = [
            experts(leaves[0], torch.tensor([len(leaves[0])], device=mesh.device), *(w[None, e] for w in leaves[2:]))
            for e in range(EXPERTS)
        ]
        return (torch.stack(everything, 1).take_along_dim(choices[..., None], 1) * gates[..., None]).sum(1)

    return found, contender(one_device, leaves, cut=own)


class Traffic(TorchDispatchMode):
    """Adds up the bytes that this rank hands to collectives, and counts the reads of values by the host."""

    bytes = reads = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.bytes += args[1].nbytes if "alltoall" in op.name() else sum(x.nbytes for x in args[0])
        self.reads += op is torch.ops.aten._local_scalar_dense.default
        return op(*args, **(kwargs or {}))


def traffic(step):
    def tolist(tensor, real=torch.Tensor.tolist):
        seen.reads += 1
        return real(tensor)

    with Traffic() as seen, mock.patch.object(torch.Tensor, "tolist", tolist):
        step()
    return seen.bytes, seen.reads


def measure(args, width):
    found, reference = contenders(args.device, width)
    check(found, reference)
    steps = {name: contender.step for name, contender in found.items()}
    # The checks between ranks thin out, and none is due in these steps.
    for _ in range(16):
        steps[OURS]()
    counted = {name: traffic(step) for name, step in steps.items()}
    # Gloo's own thread sometimes lets go of a buffer late.
    peaks = {name: min(peak_memory(step) for _ in range(5)) for name, step in steps.items()}
    return harness.Figures(harness.interleave(steps, args) if args.rounds else {}, peaks), counted


def main(argv=None):
    args, rows = harness.parse(harness.parser(__doc__, widths=[64, 256, 1024]), argv), []
    with Ranks(RANKS, "nccl" if args.device == "cuda" else "gloo") as pool:
        for width in args.widths:
            got, counted = pool.run(measure, args, width, timeout=3600)[0]
            for peer in (INDEXING, TUNED):
                ratios = got.time(OURS, peer), got.memory(OURS, peer), f"{counted[OURS][0] / counted[peer][0]:.2f}"
                rows.append([width, TOKENS[width], peer, got.duration(peer), *ratios, counted[OURS][1]])
    print(harness.table(["width", "tokens a rank", "peer", "its time", "time", "memory", "bytes", "host reads"], rows))


if __name__ == "__main__":
    main()
