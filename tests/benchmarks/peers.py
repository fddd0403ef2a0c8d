"""The same decoder without shardlang: on one device, by hand, with DTensor, with DDP and with FSDP2.

Each runs the ops of `shardlang.examples.llama`, and computes its rotary table ahead of time. Those that communicate
take the `DeviceMesh` of shardlang's mesh, so that all contenders use one process group. Each Gloo group has threads of
its own, and those of two groups are not scheduled alike.
"""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from shardlang.examples import llama
from tests.benchmarks.work import Contender, copy_layers, leaves, training_step

# The dimension of each weight that tensor parallelism splits. The norms' gains stay whole.
SPLIT = {"q": 0, "k": 0, "v": 0, "gate": 0, "up": 0, "out": 1, "down": 1}

all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def same(x):
    return x


def linears(x, *weights):
    return [F.linear(x, weight) for weight in weights]


def layer(w, x, table, enter=same, leave=same, attend=llama.attend, project=linears):
    """One layer. `enter` and `leave` mark the two tensor-parallel regions, and `project` runs their first linears."""
    h = enter(F.rms_norm(x, x.shape[-1:], w["attention_norm"], 1e-5))
    h = attend(*project(h, w["q"], w["k"], w["v"]), *table)
    x = x + leave(F.linear(h, w["out"]))
    h = enter(F.rms_norm(x, x.shape[-1:], w["mlp_norm"], 1e-5))
    gate, up = project(h, w["gate"], w["up"])
    return x + leave(F.linear(F.silu(gate) * up, w["down"]))


def mean_square(layers, x, *rest):
    for weights in layers:
        x = layer(weights, x, *rest)
    return x.square().mean()


def rotary_table(work):
    return llama.rotary_table(work.config, work.x.shape[1], work.x.dtype, work.x.device)


def one_device(work):
    layers, table = copy_layers(work), rotary_table(work)
    step = training_step(lambda: mean_square(layers, work.x, table), leaves(layers))
    return Contender(step, lambda: [step(), *(weight.grad for weight in leaves(layers))])


def conjugate(forward, backward):
    """An autograd function that runs one collective in forward and another in backward."""

    class Conjugate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Conjugate.apply


def overlapping_linears(join, start_reduction):
    """Column-parallel linears that, like Megatron-LM's, reduce the input's gradient while computing the weights'.

    `join` makes the input whole. `start_reduction` starts its backward, and returns the result and its work.
    """

    class Linears(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *weights):
            x = join(x)
            ctx.save_for_backward(x, *weights)
            return tuple(linears(x, *weights))

        @staticmethod
        def backward(ctx, *grads):
            x, *weights = ctx.saved_tensors
            total = grads[0] @ weights[0]
            for grad, weight in zip(grads[1:], weights[1:]):
                total.addmm_(grad, weight)
            reduced, work = start_reduction(total)
            of_weights = [grad.T @ x for grad in grads]
            work.wait()
            return reduced, *of_weights

    return Linears.apply


def by_hand(work, mesh, matrices=False, overlap=False):
    """Tensor parallelism as in Megatron-LM: local weights and conjugate autograd functions.

    With `matrices`, activations are [tokens, width] and not [batch, sequence, width]. That saves two reshapes around
    each linear layer, and sequence parallelism can split the rows as they lie, without a copy. `overlap`, which
    needs `matrices`, adds Megatron-LM's overlap in backward.
    """
    rank, size, group = mesh.get_local_rank(), mesh.size(), mesh.get_group()
    batch, length, width = work.x.shape
    table = rotary_table(work)
    layers = copy_layers(work, lambda name, w: w.chunk(size, SPLIT[name])[rank] if name in SPLIT else w)
    gains = [w for weights in layers for name, w in weights.items() if name not in SPLIT]

    def reduce(x):
        x = x.contiguous()  # in place after that: nothing else reads these buffers
        dist.all_reduce(x, group=group)
        return x

    def gather(x):
        pieces = x.new_empty(size * batch, length // size, width)
        all_gather(pieces, x.contiguous(), group=group)
        return pieces.view(size, batch, -1).transpose(0, 1).reshape(batch, length, width)

    def scatter(x):
        piece = x.new_empty(batch, length // size, width)
        pieces = x.reshape(batch, size, -1).transpose(0, 1).contiguous().view(size * batch, -1, width)
        reduce_scatter(piece, pieces, group=group)
        return piece

    def gather_rows(x):
        rows = x.new_empty(batch * length, width)
        all_gather(rows, x.contiguous(), group=group)
        return rows

    def scatter_rows(x):
        rows = x.new_empty(batch * length // size, width)
        reduce_scatter(rows, x.contiguous(), group=group)
        return rows

    def start_reduction(x):
        if not work.config.sequence_parallel:
            return x, dist.all_reduce(x, group=group, async_op=True)
        rows = x.new_empty(batch * length // size, width)
        return rows, reduce_scatter(rows, x, group=group, async_op=True)

    def attend_rows(q, k, v, cos, sin):
        q, k, v = (x.view(batch, length, -1, cos.shape[-1]).transpose(1, 2) for x in (q, k, v))
        q, k = llama.rotate(q, cos, sin), llama.rotate(k, cos, sin)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return heads.transpose(1, 2).reshape(batch * length, -1)

    def reduce_gains():
        for gain, grad in zip(gains, reduce(torch.stack([gain.grad for gain in gains]))):
            gain.grad = grad

    total = conjugate(reduce, same)
    x, attend = (work.x.flatten(0, 1), attend_rows) if matrices else (work.x, llama.attend)
    if work.config.sequence_parallel:
        x = x.chunk(size, -2)[rank].contiguous()
        join, split = (gather_rows, scatter_rows) if matrices else (gather, scatter)
        enter, project = (
            (same, overlapping_linears(join, start_reduction)) if overlap else (conjugate(join, split), linears)
        )
        rest = (table, enter, conjugate(split, join), attend, project)
        step = training_step(lambda: total(mean_square(layers, x, *rest) / size), leaves(layers), reduce_gains)
    else:
        enter, project = (
            (same, overlapping_linears(same, start_reduction)) if overlap else (conjugate(same, reduce), linears)
        )
        rest = (table, enter, total, attend, project)
        step = training_step(lambda: mean_square(layers, x, *rest), leaves(layers))

    def whole(name, grad):
        if name not in SPLIT:
            return grad
        pieces = [torch.empty_like(grad) for _ in range(size)]
        dist.all_gather(pieces, grad, group=group)
        return torch.cat(pieces, SPLIT[name])

    return Contender(step, lambda: [step(), *(whole(n, w.grad) for ws in layers for n, w in ws.items())])


def with_dtensor(work, mesh, compile=False):
    """Tensor parallelism with DTensor weights and activations, redistributed where Megatron-LM does."""
    residual = [Shard(1) if work.config.sequence_parallel else Replicate()]
    table = rotary_table(work)

    def place(name, weight):
        return distribute_tensor(weight, mesh, [Shard(SPLIT[name]) if name in SPLIT else Replicate()])

    def enter(x):
        return x.redistribute(placements=[Replicate()])

    def leave(x):
        return x.redistribute(placements=residual)

    def attend(q, k, v, cos, sin):
        # Local, as under PyTorch's own ColwiseParallel: DTensor has no rule for fused attention on the CPU.
        heads = llama.attend(q.to_local(), k.to_local(), v.to_local(), cos, sin)
        return DTensor.from_local(heads, mesh, [Shard(2)])

    def loss(layers, x):
        return mean_square(layers, x, table, enter, leave, attend).full_tensor()

    def reduce_gains():
        for gain in gains:
            gain.grad = gain.grad.redistribute(placements=[Replicate()])

    layers, x = copy_layers(work, place), distribute_tensor(work.x, mesh, residual)
    gains = [w for ws in layers for n, w in ws.items() if n not in SPLIT and work.config.sequence_parallel]
    forward = torch.compile(loss, fullgraph=True, dynamic=False) if compile else loss
    step = training_step(lambda: forward(layers, x), leaves(layers), reduce_gains)
    return Contender(step, lambda: [step(), *(weight.grad.full_tensor() for weight in leaves(layers))])


class Layer(nn.Module):
    def __init__(self, weights, table):
        super().__init__()
        self.table = table
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight))

    def forward(self, x):
        return layer(self._parameters, x, self.table)


def data_parallel(work, wrap, whole):
    table = rotary_table(work)
    model = wrap(nn.Sequential(*(Layer(weights, table) for weights in copy_layers(work))))
    x = work.x.chunk(dist.get_world_size())[dist.get_rank()].clone()
    step = training_step(lambda: model(x).square().mean(), model.parameters())

    def results():
        loss = step().detach()
        dist.all_reduce(loss)
        return [loss / dist.get_world_size(), *(whole(weight.grad) for weight in model.parameters())]

    return Contender(step, results)


def with_ddp(work, mesh):
    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group(), gradient_as_bucket_view=True)

    return data_parallel(work, wrap, same)


def with_fsdp2(work, mesh, prefetch=False):
    """Each layer is one group, freed after forward and gathered again in backward.

    With `prefetch`, its all-gathers are asynchronous and start one layer ahead, so that they overlap without streams.
    """

    def wrap(model):
        for module in model:
            fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
        if prefetch:
            model._set_unshard_async_op(True)
            for module, following in itertools.pairwise(model):
                module.set_modules_to_forward_prefetch([following])
        return model

    return data_parallel(work, wrap, DTensor.full_tensor)
