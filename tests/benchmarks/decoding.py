"""`generate` of a Hugging Face Llama at tp=2, beside the plain model and transformers' own tensor parallelism."""

import copy
import itertools
import tempfile
import warnings

import torch
import transformers
from transformers.distributed import DistributedConfig

import shardlang as sl
from tests.benchmarks import harness
from tests.benchmarks.hugging_face import make_llama
from tests.benchmarks.work import Contender

NEW_TOKENS = 16
STATIC_LENGTH = 512
PLAIN, OURS, THEIRS = "one device", "shardlang", "transformers"


def decoder(model, cache):
    """Each step has a prompt, and a growing cache, longer than any before. A static cache always has one length."""
    lengths = itertools.count(4, NEW_TOKENS + 1)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": True}

    def generate(length, **more):
        ids = torch.randint(3, model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(length))
        ids = ids.to(model.device)
        if cache == "static":
            more["past_key_values"] = transformers.StaticCache(model.config, max_cache_len=STATIC_LENGTH)
        return model.generate(ids, attention_mask=torch.ones_like(ids), disable_compile=True, **options, **more)

    # Two lengths come first, so that the steps show a model in service and not its first traces.
    for _ in range(2):
        generate(next(lengths))
    return Contender(
        lambda: generate(next(lengths)), lambda: generate(7, output_logits=True, return_dict_in_generate=True).logits
    )


def contenders(device, width, layers, cache):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    plain, mesh = make_llama(width, layers).eval(), sl.Mesh.distributed({"tp": 2}, device=device)
    with tempfile.TemporaryDirectory() as folder:
        # Its own `save_pretrained` would write on the first rank alone.
        plain.config.save_pretrained(folder)
        torch.save(plain.state_dict(), f"{folder}/pytorch_model.bin")
        theirs = type(plain).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    ours = sl.parallelize(copy.deepcopy(plain), sl.types_from_tp_plan(plain), mesh=mesh)
    models = {PLAIN: plain.to(device), OURS: ours, THEIRS: theirs}
    entries = {name: decoder(model, cache) for name, model in models.items()}
    return entries, entries[PLAIN]


def main(argv=None):
    options = harness.parser(__doc__, widths=[64, 256])
    # More rounds would make the prompts long, and the time that of the kernels.
    options.set_defaults(seconds=0, turn=0)
    args = harness.parse(options, argv)
    sizes = [(width, layers) for width in args.widths for layers in (4, 12) if layers == 4 or width == args.widths[-1]]
    cases = [("fake", *size, "dynamic") for size in sizes] + [("fake", *sizes[-1], "static")]
    rows = [
        [*case[1:], got.duration(PLAIN), got.time(OURS, PLAIN), got.time(THEIRS, PLAIN)]
        for case, got in harness.compare(contenders, args, cases, ranks=2, memory=False).items()
    ]
    print(harness.table(["width", "layers", "cache", PLAIN, OURS, "transformers' tensor parallelism"], rows))


if __name__ == "__main__":
    main()
