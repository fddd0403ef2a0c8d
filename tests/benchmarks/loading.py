"""How far a rank's resident memory rises while a Llama is loaded or saved on 4 ranks. Needs Linux."""

import pathlib
import re
import tempfile

import torch
import transformers

import shardlang as sl
from tests.benchmarks import harness
from tests.benchmarks.hugging_face import SHAPE, make_llama, tensor_parallel_types
from tests.ranks import Ranks

LOADS = ("load_safetensors", "load_checkpoint", "hf.from_pretrained", "from_pretrained")
SAVES = ("hf.save_pretrained", "save_pretrained")


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", pathlib.Path("/proc/self/status").read_text())[1]) * 1024


def load(folder, way, mesh):
    if way == "from_pretrained":
        model = transformers.LlamaForCausalLM.from_pretrained(folder)
    else:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder))
    if way == "hf.from_pretrained":
        return sl.hf.from_pretrained(type(model), folder, mesh, types=tensor_parallel_types(model), fsdp="dp")
    sharded = sl.shard_module(model, tensor_parallel_types(model), fsdp="dp", mesh=mesh)
    if way != "from_pretrained":
        getattr(sharded, way)(folder)
    return sharded


def save(model, way):
    """The peer gathers one weight at a time, and only the first rank keeps them."""
    first = next(model.parameters()).mesh.rank == 0
    with tempfile.TemporaryDirectory() as folder:
        if way == "hf.save_pretrained":
            sl.hf.save_pretrained(model, folder)
            return
        gathered = ((name, weight.full()) for name, weight in model.state_dict().items())
        state = {name: weight for name, weight in gathered if first}
        type(model).save_pretrained(model, folder, first, state)


def rise(small, large, way):
    """The rise in this process's peak, mapped files included, and the bytes of its share."""
    transformers.logging.disable_progress_bar()
    mesh = sl.Mesh.distributed(SHAPE, device="cpu")
    # The small model leaves imports out of the figure.
    for folder in (small, large):
        model = load(folder, "hf.from_pretrained", mesh) if way in SAVES else None
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        if way in SAVES:
            save(model, way)
        else:
            model = load(folder, way, mesh)
    return resident("VmHWM") - before, sum(getattr(weight, "local", weight).nbytes for weight in model.parameters())


def write(folder, model):
    """Safetensors, and a checkpoint from another mesh than the one that loads it."""
    model.save_pretrained(folder)
    sl.shard_module(model, fsdp="dp", mesh=sl.Mesh.simulated({"dp": 4})).save_checkpoint(folder)
    return sum(weight.nbytes for weight in model.parameters())


def main(argv=None):
    options = harness.parser(__doc__)
    options.add_argument("--layers", type=int, default=16)
    args = options.parse_args(argv)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write(small, make_llama(64))
        size = write(large, make_llama(1024, args.layers, vocab=8192))
        rows = []
        for way in (*LOADS, *SAVES):
            with Ranks(4) as pool:
                peak, share = max(pool.run(rise, small, large, way, timeout=600))
            rows.append([f"`{way}`", f"{peak / 2**20:.0f} MiB", f"{peak / share:.2f}"])
    print(
        harness.table(
            [f"loading or saving {size / 2**20:.0f} MiB with", "largest rise", "ratio to the rank's share"], rows
        )
    )


if __name__ == "__main__":
    main()
