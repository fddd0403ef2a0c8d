"""What each pass gains: a training step of the example Llama with every pass, beside the same step without that one."""

import functools
import math
from unittest import mock

import attrs
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.examples import llama
from shardlang.passes import pipeline
from tests.benchmarks import harness
from tests.benchmarks.work import LENGTHS, Contender, make_config, training_step

BATCH = 4


def plain(params, tokens, targets, config):
    return llama.loss(params, tokens, targets, config)


def mixed_precision(params, tokens, targets, config):
    with torch.autocast(tokens.device.type, torch.bfloat16):
        return llama.loss(params, tokens, targets, config)


def two_batches(params: "<dp: V>", tokens, targets, config, gather=lambda weight: sl.all_gather(weight, "dp")):
    """The model runs twice in one loss, as in preference tuning, and gathers its weights by hand each time.

    The tracer never repeats a reshard that it inserts itself, so only explicit collectives leave any to merge.
    """
    first = llama.loss(tree_map(gather, params), tokens, targets, config)
    return first + llama.loss(tree_map(gather, params), targets, tokens, config)


def checkpointed(params, tokens, targets, config):
    x = llama.embed(tokens, params["embedding"])
    for weights in params["layers"]:
        x = checkpoint(llama.decoder, [weights], x, config, use_reentrant=False)
    logits = llama.unembed(llama.norm(x, params["norm"]), params["head"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def typed_on_entry(params, tokens, targets, config):
    """Asks for every weight at once, as a signature for the whole model does."""
    return sl.shard_fn(plain, in_types=(llama.compute_types(config), None, None, None))(params, tokens, targets, config)


VARIANTS = {
    mixed_precision: "autocast to bfloat16",
    two_batches: "two batches that each call `sl.all_gather`",
    checkpointed: "checkpointed layers",
    typed_on_entry: "all weights typed in one signature",
}


@attrs.frozen
class Case:
    """A common way to train the model, which a pass changes. A fake process group shows a saving of local work best."""

    does: str
    group: str
    mesh: dict[str, int]
    width: int = 64
    fsdp: bool = False
    sequence_parallel: bool = False
    loss: object = plain
    overlap_chunks: int = 1

    def __str__(self):
        parts = ["`" + ", ".join(f"{axis}={size}" for axis, size in self.mesh.items()) + "`", f"width {self.width}"]
        parts += ["FSDP"] * self.fsdp + ["sequence parallel"] * self.sequence_parallel
        parts += [f"`overlap_chunks={self.overlap_chunks}`"] * (self.overlap_chunks > 1)
        return ", ".join(filter(None, [*parts, VARIANTS.get(self.loss), f"{self.group} group"]))


TP, DP = {"tp": 2}, {"dp": 2}
CASES = {
    "drop_no_ops": Case("drops views and casts that change nothing", "fake", TP),
    "flatten_batch_dims": Case("keeps activations as matrices between linear layers", "fake", TP),
    "hoist_constants": Case("computes tables and masks once, not in every step", "fake", TP),
    "reduce_in_place": Case("all-reduces a matrix product in its own buffer, without a copy", "fake", TP, 256),
    "merge_repeated_reshards": Case(
        "reshards a value once, however often that is asked for", "real", DP, fsdp=True, loss=two_batches
    ),
    "fuse_reshards": Case(
        "merges sums over several axes, turns an all-reduce and a slice into a reduce-scatter, and drops round trips",
        "real",
        DP | TP,
        fsdp=True,
        sequence_parallel=True,
    ),
    "cast_before_gathers": Case(
        "gathers a weight in the lower precision in which it is used", "real", DP, 256, fsdp=True, loss=mixed_precision
    ),
    "lift_out_of_checkpoints": Case(
        "lets the weights of checkpointed layers share buckets", "real", DP, loss=checkpointed
    ),
    "sink_weights": Case("gathers a weight just before its first use", "real", DP, 256, fsdp=True, loss=typed_on_entry),
    "fill_buckets": Case("sends several weights or gradients in one collective (`bucket_mb`)", "real", DP),
    "chunk_rows": Case(
        "pipelines collectives with their matmuls (`overlap_chunks`)", "real", TP, 256, overlap_chunks=2
    ),
    "defer_weight_gradients": Case(
        "computes weights' gradients while an activation's is sent", "real", TP, 256, overlap_chunks=2
    ),
    "overlap": Case("computes while collectives run (`overlap`)", "real", DP, 256, fsdp=True),
    "regather": Case("frees a gathered weight until backward (`regather_weights`)", "real", DP, 256, fsdp=True),
}


def whole_inputs(case, device):
    config = make_config(case.width, case.sequence_parallel)
    text = torch.randint(config.vocab, (BATCH, LENGTHS[case.width] + 1), generator=torch.Generator().manual_seed(1))
    return llama.init(config, device=device), [text[:, :-1].to(device), text[:, 1:].to(device)], config


def planned(case, mesh, without=None):
    """The case's loss as a `shard_fn` that was planned without the pass of that name, and its arguments."""
    params, batch, config = whole_inputs(case, mesh.device)
    params = sl.shard(params, llama.storage_types(config, case.fsdp), mesh=mesh)
    loss, inputs = (
        sl.shard_fn(case.loss, overlap_chunks=case.overlap_chunks),
        (params, *sl.shard(batch, llama.BATCH, mesh=mesh), config),
    )
    with mock.patch.object(pipeline, "PASSES", [run for run in pipeline.PASSES if run.__name__ != without]):
        loss.plan(*inputs)
    return loss, inputs


def with_shardlang(loss, inputs):
    step = training_step(lambda: loss(*inputs), sl.local_tensors(inputs[0]))
    return Contender(step, lambda: [step().full(), *(w.grad.full() for w in llama.named(inputs[0]).values())])


def on_one_device(case, device):
    params, batch, config = whole_inputs(case, device)
    weights = llama.named(params).values()
    loss = functools.partial(two_batches, gather=lambda weight: weight) if case.loss is two_batches else case.loss
    step = training_step(lambda: loss(params, *batch, config), weights)
    return Contender(step, lambda: [step(), *(w.grad for w in weights)], autocast=case.loss is mixed_precision)


def contenders(device, name):
    case = CASES[name]
    mesh = sl.Mesh.distributed(case.mesh, device=device)
    entries = {"without": with_shardlang(*planned(case, mesh, name)), "with": with_shardlang(*planned(case, mesh))}
    return entries, on_one_device(case, device)


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--passes", nargs="+", choices=list(CASES), default=list(CASES))
    args = harness.parse(options, argv)
    found = {}
    for ranks in (2, 4):
        if cases := [(CASES[n].group, n) for n in args.passes if math.prod(CASES[n].mesh.values()) == ranks]:
            found |= {name: got for (_, name), got in harness.compare(contenders, args, cases, ranks).items()}
    rows = [
        [f"`{name}`", case.does, str(case), found[name].time("with", "without"), found[name].memory("with", "without")]
        for name, case in CASES.items()
        if name in found
    ]
    print(harness.table(["pass", "what it does", "measured with", "time", "memory"], rows))


if __name__ == "__main__":
    main()
