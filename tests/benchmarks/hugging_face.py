"""A Hugging Face Llama's training step under `shard_module`, beside `parallelize_module` plus `fully_shard`."""

import copy
import warnings

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardlang as sl
from tests.benchmarks import harness
from tests.benchmarks.work import LENGTHS, Contender, check, training_step
from tests.memory import peak_memory
from tests.ranks import Ranks

SHAPE = {"dp": 2, "tp": 2}
BATCH = 4


def make_llama(width, layers=4, vocab=512):
    heads = max(8, width // 64)
    config = transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def on_one_device(model, ids):
    step = training_step(lambda: model(input_ids=ids, labels=ids).loss, model.parameters())
    return Contender(step, lambda: [step(), *(weight.grad for weight in model.parameters())])


def with_pytorch(model, ids):
    """The model's own tensor-parallel plan, which gathers the logits, with each layer as one FSDP group."""
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh(ids.device.type, tuple(SHAPE.values()), mesh_dim_names=tuple(SHAPE))
    model = copy.deepcopy(model)
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        fully_shard(parallelize_module(layer, mesh["tp"], plan), mesh=mesh["dp"])
    parallelize_module(model.model.embed_tokens, mesh["tp"], RowwiseParallel(input_layouts=Replicate()))
    parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    fully_shard(model, mesh=mesh["dp"])
    own = ids.chunk(SHAPE["dp"])[mesh["dp"].get_local_rank()]
    step = training_step(lambda: model(input_ids=own, labels=own).loss, model.parameters())

    def results():
        loss = step().detach()
        dist.all_reduce(loss)
        return [loss / mesh.size(), *(weight.grad.full_tensor() for weight in model.parameters())]

    return Contender(step, results)


def with_shardlang(model, ids):
    mesh = sl.Mesh.distributed(SHAPE, device=ids.device.type)
    sharded = sl.shard_module(model, sl.types_from_tp_plan(model), fsdp="dp", mesh=mesh)
    own = sl.shard(ids, "<dp: S(0)>", mesh)
    step = training_step(lambda: sharded(input_ids=own, labels=own).loss, sharded.parameters())
    return Contender(step, lambda: [step().full(), *(weight.grad.full() for weight in sharded.params.values())])


def contenders(width, device):
    """Those that are timed, and the one device that they must equal."""
    model = make_llama(width).to(device)
    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTHS[width])).to(device)
    entries = {"shardlang": with_shardlang(model, ids), "DTensor and FSDP2": with_pytorch(model, ids)}
    return entries, on_one_device(model, ids)


def measure(args, width, entries, where):
    steps = {name: entry.step for name, entry in entries.items()}
    times = harness.interleave(steps, args)
    peaks = {name: peak_memory(step) for name, step in steps.items()}
    title = f"Hugging Face Llama at dp=2, tp=2, {where}, width {width}, batch {BATCH}, sequence {LENGTHS[width]}"
    return harness.table(title, times, peaks)


def check_then_measure(args, width):
    entries, reference = contenders(width, args.device)
    check(entries, reference)
    return measure(args, width, entries, "4 real ranks") if "real" in args.ranks else None


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--widths", type=int, nargs="+", choices=list(LENGTHS), default=[64, 256, 1024])
    options.add_argument("--ranks", nargs="+", choices=["fake", "real"], default=["fake", "real"])
    args = harness.parse(options, argv)
    for width in args.widths:
        # A fake group moves no data, so the results are checked on real ranks whichever are timed.
        if args.device == "cuda" and torch.cuda.device_count() < 4:
            print("Not run or checked on real ranks: that takes four GPUs.")
        else:
            with Ranks(4, "nccl" if args.device == "cuda" else "gloo") as pool:
                if report := pool.run(check_then_measure, args, width, timeout=3600)[0]:
                    print(report)
        if "fake" in args.ranks:
            with harness.fake_ranks(4):
                print(measure(args, width, contenders(width, args.device)[0], "fake process group"))


if __name__ == "__main__":
    main()
