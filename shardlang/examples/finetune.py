"""Fine-tune a pretrained Hugging Face language model with LoRA and the Trainer.

It saves and resumes halfway, merges the adapter into a model that plain transformers loads, and prints a sample.

python -m shardlang.examples.finetune --model distilbert/distilgpt2 --mesh dp=2,tp=2 --export tuned
torchrun --nproc-per-node 4 -m shardlang.examples.finetune --model distilbert/distilgpt2 --mesh dp=2,tp=2
"""

import argparse
import contextlib
import glob
import importlib.util
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

import shardlang as sl
from shardlang import hf
from shardlang.examples import launch, options, text
from shardlang.examples.launch import say

BATCH_SIZE = 4
LENGTH = 64
LEARNING_RATE = 5e-4
SAMPLE_TOKENS = 32
# GPT-2 carries no tensor-parallel plan. Its weights are [inputs, outputs], and `c_attn` fuses q, k and v.
GPT2_TYPES = {
    "*.wte.weight": "<tp: S(0)>",
    "*.c_attn.*": "<tp: S(-1, blocks=3)>",
    "*.c_fc.*": "<tp: S(-1)>",
    "*.c_proj.weight": "<tp: S(0)>",
}


@attrs.frozen
class Pretrained:
    """Where a model's weights are, with its configuration and its tokeniser."""

    name: str
    config: Any
    tokenizer: Any

    @staticmethod
    def fetch(name: str) -> "Pretrained":
        """The model in a folder, or on the Hugging Face Hub. Raises `ValueError` with the cause if there is none."""
        import transformers

        transformers.logging.disable_progress_bar()
        place = os.path.expanduser(name.strip())
        if os.path.isfile(place):
            raise ValueError(f"{name!r} is a file; give the folder that holds the model")
        try:
            config = transformers.AutoConfig.from_pretrained(place)
            return Pretrained(place, config, transformers.AutoTokenizer.from_pretrained(place))
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the model {name!r}: {error}") from None

    def load(self, mesh: sl.Mesh) -> Any:
        """The model on a mesh. Each rank reads only its share of the weights."""
        from transformers import AutoModelForCausalLM

        types = GPT2_TYPES if self.config.model_type == "gpt2" else None
        return hf.from_pretrained(AutoModelForCausalLM, self.name, mesh, types=types, fsdp="dp", dtype=torch.float32)

    def encode(self, words: str, piece: int = 2**18) -> Tensor:
        """The tokens of a text, taken `piece` characters at a time so that a long one fits in memory."""
        pieces = (words[start : start + piece] for start in range(0, len(words), piece))
        ids = (self.tokenizer(part, add_special_tokens=False, verbose=False).input_ids for part in pieces)
        return torch.cat([torch.zeros(0, dtype=torch.long), *(torch.tensor(part, dtype=torch.long) for part in ids)])


class Windows(torch.utils.data.IterableDataset[dict[str, Tensor]]):
    """Endless random windows of a text, without those of the first `skipped` steps."""

    def __init__(self, tokens: Tensor, skipped: int = 0) -> None:
        self.tokens, self.skipped = tokens, skipped

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        batches = itertools.islice(text.batches(self.tokens, BATCH_SIZE, LENGTH), self.skipped, None)
        for row in (row for ids, _ in batches for row in ids):
            # Nothing predicts the first token, so the Trainer must not count it.
            yield {"input_ids": row, "labels": torch.cat([row.new_tensor([-100]), row[1:]])}


def with_adapter(model: Any) -> Any:
    """The model with a new LoRA adapter on each linear layer, and no dropout, so that every mesh gives one result."""
    import peft

    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    torch.manual_seed(0)
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear", fan_in_fan_out=is_gpt2)
    return peft.get_peft_model(model, config)


def train(source: Pretrained, mesh: sl.Mesh, tokens: Tensor, folder: str, until: int) -> tuple[Any, list[float]]:
    """Start afresh from the last checkpoint, or else the pretrained weights, train up to step `until`, and save."""
    import peft
    import transformers

    class Trainer(hf.TrainerMixin, transformers.Trainer):
        def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
            if "loss" in logs:
                losses.append(logs["loss"])
                step = start + self.state.global_step
                if step in (done + 1, until) or step % max(1, until // 20) == 0:
                    say(mesh, f"step {step}  loss {losses[-1]:.4f}")

    model, losses = source.load(mesh), list[float]()
    # Release 0.1 of this command trained every weight. The adapter continues from the weights that it saved.
    start = 0
    if glob.glob("save-*", root_dir=folder):
        with contextlib.suppress(FileNotFoundError):
            start = sl.load_checkpoint(folder, model)["step"]
    last = last_checkpoint(folder)
    if done := start + (int(last.rpartition("-")[2]) if last else 0):
        say(mesh, f"Resumed after step {done}.")
    if done >= until:
        return peft.PeftModel.from_pretrained(model, last) if last else with_adapter(model), losses

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=until - start,
        # With `split_batches` this is the global batch, so a run can resume on any mesh.
        per_device_train_batch_size=BATCH_SIZE,
        accelerator_config={"split_batches": True},
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_total_limit=1,
        report_to="none",
        disable_tqdm=mesh.rank > 0 or not sys.stderr.isatty(),
        use_cpu=mesh.device.type == "cpu",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(with_adapter(model), arguments, train_dataset=Windows(tokens, start))
    trainer.train(last)
    say(mesh, f"Saved {last_checkpoint(folder)}.")
    return trainer.model, losses


def last_checkpoint(folder: str) -> str | None:
    """The Trainer's newest checkpoint, unless it was interrupted before its last file."""
    finished = map(os.path.dirname, glob.glob("checkpoint-*/trainer_state.json", root_dir=folder))
    steps = [int(step) for name in finished if (step := name.removeprefix("checkpoint-")).isdecimal()]
    return os.path.join(folder, f"checkpoint-{max(steps)}") if steps else None


def sample(source: Pretrained, mesh: sl.Mesh, prompt: Tensor) -> str:
    """The prompt and a greedy continuation. The cache has a fixed size, so one trace serves every token."""
    ids = prompt[None].to(mesh.device)
    tokens = source.load(mesh).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=SAMPLE_TOKENS,
        do_sample=False,
        no_repeat_ngram_size=2,
        cache_implementation="static",
        pad_token_id=source.tokenizer.eos_token_id,
    )
    return source.tokenizer.decode(tokens[0])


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
    parser.add_argument("--export", metavar="FOLDER", help="where to write the merged model (default: keep nothing)")
    return parser


def main(argv: Sequence[str] | None = None) -> tuple[list[float], str]:
    """Run the command, and return the loss of each step and the sample."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if missing := [name for name in ("transformers", "peft", "accelerate") if not importlib.util.find_spec(name)]:
        parser.error(f'this example needs {missing[0]}: pip install "shardlang[peft,accelerate]"')
    try:
        words = text.read_text(args.text)
        mesh = options.make_mesh(args.mesh and " ".join(args.mesh))
        source = Pretrained.fetch(args.model)
        tokens, prompt = source.encode(words), source.encode(args.prompt)
        room = source.config.max_position_embeddings - SAMPLE_TOKENS
        if not 0 < len(prompt) <= room:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and must have from 1 to {room}")
        with scratch_folder() as scratch:
            folder = os.path.expanduser(args.checkpoints or scratch)
            export = os.path.expanduser(args.export or os.path.join(scratch, "merged"))
            for place in (folder, export):
                os.makedirs(place, exist_ok=True)
            if os.path.isdir(source.name) and os.path.samefile(export, source.name):
                raise ValueError("--export would overwrite the pretrained model; give another folder")
            say(mesh, f"Fine-tuning {source.name} with LoRA on {launch.describe(mesh)}.")
            first = train(source, mesh, tokens, folder, (args.steps + 1) // 2)[1]
            trained, second = train(source, mesh, tokens, folder, args.steps)
            hf.save_pretrained(trained.merge_and_unload(), export)
            del trained
            if mesh.rank == 0:
                source.tokenizer.save_pretrained(export)
            say(mesh, f"Exported the merged model to {export}.")
            words = sample(attrs.evolve(source, name=export), options.make_mesh(f"tp={mesh.size}"), prompt)
    except (ValueError, OSError, sl.ShardTypeError) as error:
        parser.error(str(error))
    say(mesh, f"\nA sample from the export, decoded at tp={mesh.size}:\n{words}")
    return first + second, words


if __name__ == "__main__":
    main()
    launch.finish()
