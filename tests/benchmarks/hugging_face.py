"""A Hugging Face Llama's training step under `shard_module`, beside `parallelize_module` plus `fully_shard`."""

import copy
import warnings

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import shardlang as sl
from tests.benchmarks import harness
from tests.benchmarks.work import LENGTHS, Contender, training_step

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


def with_pytorch(model, ids, mesh):
    """The model's own tensor-parallel plan with a parallel loss, and each layer as one FSDP group."""
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    model = copy.deepcopy(model)
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    # With a block's input made a DTensor once, backward sums its gradient once, and not for each projection.
    whole = {"hidden_states": Replicate()}
    plan["self_attn"] = PrepareModuleInput(input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole)
    plan["mlp"] = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
    for layer in model.model.layers:
        fully_shard(parallelize_module(layer, mesh["tp"], plan), mesh=mesh["dp"])
    parallelize_module(model.model.embed_tokens, mesh["tp"], RowwiseParallel(input_layouts=Replicate()))
    parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(use_local_output=False))
    fully_shard(model, mesh=mesh["dp"])
    own = ids.chunk(SHAPE["dp"])[mesh["dp"].get_local_rank()]
    step = loss_parallel()(training_step(lambda: model(input_ids=own, labels=own).loss, model.parameters()))

    def results():
        loss = step().detach().to_local()
        dist.all_reduce(loss)
        return [loss / mesh.size(), *(weight.grad.full_tensor() for weight in model.parameters())]

    return Contender(step, results)


def tensor_parallel_types(model):
    """The model's own plan, with the embedding split by rows as in `with_pytorch`."""
    return {"*.embed_tokens.weight": "<tp: S(0)>", **sl.types_from_tp_plan(model)}


def with_shardlang(model, ids, mesh):
    sharded = sl.shard_module(model, tensor_parallel_types(model), fsdp="dp", mesh=mesh)
    own = sl.shard(ids, "<dp: S(0)>", mesh)
    step = training_step(lambda: sharded(input_ids=own, labels=own).loss, sharded.parameters())
    return Contender(step, lambda: [step().full(), *(weight.grad.full() for weight in sharded.params.values())])


def contenders(device, width):
    model, mesh = make_llama(width).to(device), sl.Mesh.distributed(SHAPE, device=device)
    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTHS[width])).to(device)
    entries = {"PyTorch": with_pytorch(model, ids, mesh.device_mesh), "shardlang": with_shardlang(model, ids, mesh)}
    return entries, on_one_device(model, ids)


def main(argv=None):
    args = harness.parse(harness.parser(__doc__, widths=[64, 256, 1024]), argv)
    cases = [(group, width) for group in ("fake", "real") for width in args.widths]
    rows = [
        [*case, got.duration("PyTorch"), got.time("shardlang", "PyTorch"), got.memory("shardlang", "PyTorch")]
        for case, got in harness.compare(contenders, args, cases, ranks=4).items()
    ]
    print(harness.table(["process group", "width", "DTensor and FSDP2", "shardlang", "shardlang's memory"], rows))


if __name__ == "__main__":
    main()
