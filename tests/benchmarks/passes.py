"""What each pass gains: a step that it applies to, with every pass and without that one."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.examples import llama
from shardlang.passes import pipeline
from tests.benchmarks import harness
from tests.benchmarks.work import make_work, sharded_loss, training_step
from tests.memory import peak_memory


def decoder(axis, width, fsdp=False):
    return lambda device: sharded_loss(make_work(width, device, batch=4), sl.Mesh.distributed({axis: 2}), fsdp)


def layer_by_layer(run, width, fsdp, in_signature=False):
    def make(device):
        work = make_work(width, device, batch=4)
        _, args = sharded_loss(work, sl.Mesh.distributed({"dp": 2}), fsdp)

        @sl.shard_fn(in_types=(llama.compute_types(work.config)["layers"] if in_signature else None, None))
        def loss(layers, x) -> "<dp: P>":
            for weights in layers:
                x = run(llama.decoder, [weights], x, work.config)
            return x.square().mean()

        return loss, args

    return make


def on_a_weight(function, size=1024, rows=None):
    """`function` of a batch and a weight that are both split by rows."""

    def make(device):
        whole = torch.ones(8, size, device=device), torch.ones(rows or size, size, device=device, requires_grad=True)
        return sl.shard_fn(function), sl.shard(whole, "<dp: S(0)>", sl.Mesh.distributed({"dp": 2}))[::-1]

    return make


def fussy(w, x):
    for _ in range(20):
        w = w.view(w.shape).expand(w.shape)[:, : w.shape[1]].sin()
    return w.sum()


def gathered_twice(w: "<dp: V>", x: "<dp: V>"):
    return F.linear(x, sl.all_gather(w, "dp")).sum() + F.linear(x.cos(), sl.all_gather(w, "dp")).sum()


def there_and_back(w, x):
    return sl.reshard(sl.reshard(w, "<dp: I>"), "<dp: S(1)>").square().sum()


def covariance(w, x):
    with torch.no_grad():
        scale = (w.T @ w).amax()
    return (w / scale).sum()


def in_bfloat16(w: "<dp: R>", x):
    return F.linear(x.bfloat16(), w.bfloat16()).sum()


# For each pass: whether it saves local work, which a fake process group shows best, and what it is tried on.
CASES = {
    "drop_no_ops": (True, on_a_weight(fussy, 8)),
    "fold_rows": (True, decoder("tp", 64)),
    "hoist_constants": (True, decoder("tp", 64)),
    "reduce_in_place": (True, on_a_weight(covariance, rows=8)),
    "merge_repeats": (False, on_a_weight(gathered_twice)),
    "shorten_chains": (False, on_a_weight(there_and_back)),
    "cast_before_gathers": (False, on_a_weight(in_bfloat16)),
    "lift_out_of_checkpoints": (False, layer_by_layer(lambda *a: checkpoint(*a, use_reentrant=False), 64, False)),
    "sink_weights": (False, layer_by_layer(lambda f, *a: f(*a), 256, fsdp=True, in_signature=True)),
    "fill_buckets": (False, decoder("dp", 64)),
    "overlap": (False, decoder("dp", 256, fsdp=True)),
    "regather": (False, decoder("dp", 256, fsdp=True)),
}


def compare(args, name):
    steps, plans = {}, {}
    without = mock.patch.object(pipeline, "PASSES", [run for run in pipeline.PASSES if run.__name__ != name])
    for label, context in (("without", without), ("with", contextlib.nullcontext())):
        loss, inputs = CASES[name][1](args.device)
        with context:
            plans[label] = loss.plan(*inputs)
        steps[label] = training_step(lambda loss=loss, inputs=inputs: loss(*inputs), sl.local_tensors(inputs[0]))
    times = harness.interleave(steps, args)
    peaks = {label: peak_memory(step) for label, step in steps.items()}
    where = "fake process group" if dist.get_backend() == "fake" else "2 real ranks"
    return harness.table(f"{name}, {where}: {' to '.join(map(_sent, plans.values()))}", times, peaks)


def _sent(plan):
    return f"{len(plan.collectives)} calls of {sum(c.bytes for c in plan.collectives) / 2**20:.2f} MiB"


def on_real_ranks(args, names):
    return "\n".join(compare(args, name) for name in names)


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--passes", nargs="+", choices=list(CASES), default=list(CASES))
    args = harness.parse(options, argv)
    with harness.fake_ranks(2):
        for name in args.passes:
            if CASES[name][0]:
                print(compare(args, name))
    if report := harness.on_two_ranks(on_real_ranks, args, [name for name in args.passes if not CASES[name][0]]):
        print(report)


if __name__ == "__main__":
    main()
