"""Fine-tune a pretrained Hugging Face language model, with a save and a resume halfway, and print a sample.

python -m shardlang.examples.finetune --model distilbert/distilgpt2 --mesh dp=2,tp=2
torchrun --nproc-per-node 4 -m shardlang.examples.finetune --model distilbert/distilgpt2 --mesh dp=2,tp=2
"""

import argparse
import contextlib
import importlib.util
import inspect
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

import shardlang as sl
from shardlang.examples import launch, options, text
from shardlang.examples.launch import say

BATCH_SIZE = 4
LENGTH = 64
LEARNING_RATE = 1e-4
SAMPLE_TOKENS = 32
INPUTS = {"input_ids": "<dp: S(0)>", "labels": "<dp: S(0)>"}
# GPT-2 carries no tensor-parallel plan. Its weights are [inputs, outputs], and `c_attn` fuses q, k and v.
GPT2_TYPES = {
    "*.wte.weight": "<tp: S(0)>",
    "*.c_attn.*": "<tp: S(-1, blocks=3)>",
    "*.c_fc.*": "<tp: S(-1)>",
    "*.c_proj.weight": "<tp: S(0)>",
}


@attrs.frozen
class Pretrained:
    """A model on the meta device, with its tokeniser, its types, and the folder that holds its weights."""

    folder: str
    model: Any
    tokenizer: Any
    types: dict[str, str]

    @staticmethod
    def fetch(name: str) -> "Pretrained":
        """The model in a folder, or on the Hugging Face Hub. Raises `ValueError` with the cause if there is none."""
        import huggingface_hub
        import transformers

        folder = os.path.expanduser(name.strip())
        if os.path.isfile(folder):
            raise ValueError(f"{name!r} is a file; give the folder that holds the model")
        try:
            if not os.path.isdir(folder):
                wanted = ["*.json", "*.txt", "*.model", "model*.safetensors"]
                folder = huggingface_hub.snapshot_download(folder, allow_patterns=wanted, ignore_patterns="*/*")
            config = transformers.AutoConfig.from_pretrained(folder)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the model {name!r}: {error}") from None
        if config.model_type != "gpt2" and not model.tp_plan:
            raise ValueError(f"{name!r} carries no tensor-parallel plan; give a GPT-2, or a model such as Llama")
        types = GPT2_TYPES if config.model_type == "gpt2" else sl.types_from_tp_plan(model)
        # Without dropout, every mesh gives the losses of one device.
        return Pretrained(folder, model.eval(), tokenizer, types)

    def encode(self, words: str, piece: int = 2**18) -> Tensor:
        """The tokens of a text, taken `piece` characters at a time so that a long one fits in memory."""
        pieces = (words[start : start + piece] for start in range(0, len(words), piece))
        ids = (self.tokenizer(part, add_special_tokens=False, verbose=False).input_ids for part in pieces)
        return torch.cat([torch.zeros(0, dtype=torch.long), *(torch.tensor(part, dtype=torch.long) for part in ids)])


def train(
    source: Pretrained, mesh: sl.Mesh, tokens: Tensor, folder: str, until: int
) -> tuple[sl.ShardedModule, list[float]]:
    """Start afresh from the last checkpoint, or else the pretrained weights, train up to step `until`, and save."""
    model = sl.shard_module(source.model, source.types, INPUTS, fsdp="dp", mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    try:
        done = model.load_checkpoint(folder, optimizer)["step"]
        say(mesh, f"Resumed after step {done}.")
    except FileNotFoundError:
        done = 0
        model.load_safetensors(source.folder)

    losses = []
    batches = enumerate(itertools.islice(text.batches(tokens, BATCH_SIZE, LENGTH), done, until), done + 1)
    for step, (ids, _) in launch.progress(mesh, batches, total=until, initial=done):
        ids = ids.to(mesh.device)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        sl.clip_grad_norm_(model.params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step in (done + 1, until) or step % max(1, until // 20) == 0:
            say(mesh, f"step {step}  loss {losses[-1]:.4f}")
    if losses:
        say(mesh, f"Saved {model.save_checkpoint(folder, optimizer, extra={'step': until}, keep=1)}.")
    return model, losses


@torch.no_grad()
def decode(model: sl.ShardedModule, prompt: Tensor, count: int) -> Tensor:
    """The prompt and `count` more tokens, each the likeliest. The cache has a fixed size, so one trace serves all."""
    import transformers

    # transformers renamed this argument during its fifth release series.
    keyword = "cache" if "cache" in inspect.signature(model.module.forward).parameters else "past_key_values"
    cache = {keyword: transformers.StaticCache(model.config, max_cache_len=prompt.shape[1] + count)}
    tokens = [prompt]
    for _ in range(count):
        tokens.append(model(tokens[-1], logits_to_keep=1, **cache).logits.full().argmax(-1))
    return torch.cat(tokens, 1)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A temporary folder that the ranks on one machine share."""
    with tempfile.TemporaryDirectory(prefix="shardlang-") as own:
        names = [own]
        if launch.under_torchrun():
            dist.broadcast_object_list(names)
        yield names[0]
        if launch.under_torchrun():
            dist.barrier()


def make_parser() -> argparse.ArgumentParser:
    """The command's options."""
    parser = options.command("finetune", __doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--mesh", nargs="+", metavar="AXIS=SIZE", help="such as tp=4 (default: dp=2,tp=2)")
    parser.add_argument("--steps", type=options.count, default=20, help="the step to train up to (default: 20)")
    parser.add_argument("--text", metavar="FILE", help="text to learn (default: Python's help topics)")
    parser.add_argument("--prompt", default="A class definition", help="how the sample starts")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="where to save and resume (default: keep nothing)")
    return parser


def main(argv: Sequence[str] | None = None) -> tuple[list[float], str]:
    """Run the command, and return the loss of each step and the sample."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if importlib.util.find_spec("transformers") is None:
        parser.error('this example needs transformers: pip install "shardlang[hf]"')
    try:
        words = text.read_text(args.text)
        mesh = options.make_mesh(args.mesh and " ".join(args.mesh))
        source = Pretrained.fetch(args.model)
        tokens, prompt = source.encode(words), source.encode(args.prompt)
        room = source.model.config.max_position_embeddings - SAMPLE_TOKENS
        if not 0 < len(prompt) <= room:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and must have from 1 to {room}")
        if args.checkpoints:
            os.makedirs(os.path.expanduser(args.checkpoints), exist_ok=True)
        say(mesh, f"Fine-tuning {source.model.num_parameters():,} parameters on {launch.describe(mesh)}.")
        with scratch_folder() as scratch:
            folder = args.checkpoints or scratch
            first = train(source, mesh, tokens, folder, (args.steps + 1) // 2)[1]
            trained, second = train(source, mesh, tokens, folder, args.steps)
    except (ValueError, OSError, sl.ShardTypeError) as error:
        parser.error(str(error))
    serving = sl.shard_module(trained, source.types, mesh=options.make_mesh(f"tp={mesh.size}"))
    sample = source.tokenizer.decode(decode(serving, prompt[None].to(mesh.device), SAMPLE_TOKENS)[0])
    say(mesh, f"\nA sample, decoded at tp={mesh.size}:\n{sample}")
    return first + second, sample


if __name__ == "__main__":
    main()
    launch.finish()
