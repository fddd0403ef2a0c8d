"""Transformers' Llamas under `fsdp`, beside FSDP2: a step's collectives, memory and copies, at full size."""

import itertools
import warnings

import attrs
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardlang as sl
from shardlang.communication.flat_storage import allocation_of
from tests.benchmarks import harness
from tests.benchmarks.dry_run import CopiedBytes, WithoutKernels
from tests.benchmarks.work import training_step
from tests.memory import LiveMemory
from tests.ranks import counting

_FIELDS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]
MODELS = {
    "8B": ("Llama 3 8B", 8, (128_256, 4096, 14_336, 32, 32, 8), False),
    "70B": ("Llama 3 70B", 64, (128_256, 8192, 28_672, 80, 64, 8), False),
    "1B": ("Llama 3.2 1B", 8, (128_256, 2048, 8192, 16, 32, 8), True),
    "small": ("12 layers of width 256", 8, (1024, 256, 704, 12, 8, 4), False),
}
"""Each model's title, its number of ranks, its sizes, and whether its embedding is its head too."""


def make_config(name):
    _, _, sizes, tied = MODELS[name]
    return transformers.LlamaConfig(**dict(zip(_FIELDS, sizes)), tie_word_embeddings=tied, use_cache=False)


def make_model(config, dtype=torch.bfloat16, checkpointed=False):
    """A model on the meta device."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if checkpointed:
        warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def with_fsdp2(model, mesh, length):
    """Each layer is one group, and the rest of the model another, as FSDP2's tutorial has it."""
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh.device_mesh)
    model.to_empty(device="cpu")
    ids = torch.zeros(1, length, dtype=torch.long)
    return training_step(lambda: model(input_ids=ids, labels=ids).loss, model.parameters())


def with_shardlang(model, mesh, length, **options):
    sl.parallelize(model, fsdp="dp", inputs=dict.fromkeys(["input_ids", "labels"], "<dp: V>"), mesh=mesh, **options)
    # It counts as initialised once it has been written into.
    torch.autograd.graph.increment_version([weight.local for weight in model.parameters()])
    ids = torch.zeros(1, length, dtype=torch.long)
    return training_step(lambda: model(input_ids=ids, labels=ids).loss, model.parameters())


CONTENDERS = {"FSDP2": with_fsdp2, "shardlang": with_shardlang}


@attrs.frozen
class Counts:
    collectives: int
    peak: int
    copied: float
    """The bytes that are copied around collectives, over those of the whole model."""


def count_step(contender, config, ranks, length, checkpointed=False):
    """The `Counts` of one step of the first rank, on one sequence of `length` tokens."""
    model = make_model(config, checkpointed=checkpointed)
    size = sum(parameter.nbytes for parameter in model.parameters())
    with harness.fake_ranks(ranks):
        mesh = sl.Mesh.distributed({"dp": ranks})
        _ = mesh.device_mesh
        with WithoutKernels():
            step = CONTENDERS[contender](model, mesh, length)
            with LiveMemory() as live, CopiedBytes() as copied, counting() as calls:
                for weight in model.parameters():
                    live.note(allocation_of(weight.to_local() if isinstance(weight, DTensor) else weight.local))
                step()
    return Counts(len(calls), live.peak, copied.bytes / size)


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    options.add_argument("--length", type=int, default=1024, help="the tokens of a rank")
    args = harness.parse(options, argv)
    rows = []
    for name, checkpointed in itertools.product(args.models, (False, True)):
        title, ranks, *_ = MODELS[name]
        theirs, ours = (count_step(c, make_config(name), ranks, args.length, checkpointed) for c in CONTENDERS)
        memory = f"{theirs.peak / 2**20:,.0f} MiB", f"{ours.peak / theirs.peak:.2f}"
        copied = f"{theirs.copied:.2f}", f"{ours.copied:.2f}"
        rows.append(
            [title + ", checkpointed" * checkpointed, ranks, theirs.collectives, ours.collectives, *memory, *copied]
        )
    titles = ["FSDP2's collectives", "ours", "FSDP2's memory", "ours", "FSDP2's copies", "ours"]
    print(harness.table(["model", "ranks", *titles], rows))


if __name__ == "__main__":
    main()
