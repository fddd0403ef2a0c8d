"""Ranks the ways to train a language model on a cluster, and prints code for the fastest. It downloads no weights."""

from __future__ import annotations

import argparse
import fractions
import re
import sys
from collections.abc import Sequence

import torch

from shardlang.display.choices import table_text
from shardlang.errors import ShardTypeError
from shardlang.planner.pretrained import build, building_code, located
from shardlang.planner.search import search
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.optimizers import optimizer_name

_DTYPES = {"bfloat16": torch.bfloat16, "bf16": torch.bfloat16, "float32": torch.float32, "fp32": torch.float32}


def count(text: str) -> int:
    """Reads 8192, 8,192, 8_192 and 8k alike."""
    found = re.fullmatch(r"(\d+|\d{1,3}(?:[,_ ]\d{3})+|\d+\.\d+(?= ?[km])) ?([km]?)", text.strip().lower())
    number = found and fractions.Fraction(re.sub("[,_ ]", "", found[1])) * 1024 ** " km".index(found[2] or " ")
    if not number or number.denominator != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number, such as 512, 8,192 or 8k")
    return int(number)


def gibibytes(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:g|gb|gib)?", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB, such as 80")
    return float(found[1]) * 2**30


def dtype(text: str) -> torch.dtype:
    if (name := text.strip().lower().removeprefix("torch.")) not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not bfloat16 or float32")
    return _DTYPES[name]


def sizes(text: str) -> dict[str, int]:
    entry = r"(\w+)\s*[=:]\s*(\d+)"
    pairs = re.findall(entry, text.lower())
    if not pairs or re.sub(entry, "", text).strip(" ,") or len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} does not give one size for each axis, as tp=8,pp=1 does")
    return {axis: count(size) for axis, size in pairs}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m shardlang.planner", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, a config.json, or the folder that holds one")
    add("--gpu", required=True, help="A100, A100-40GB, H100, H800, H200 or B200")
    add("--nodes", type=count, default=1, help="default: 1")
    add("--gpus-per-node", type=count, default=8, metavar="N", help="default: 8")
    add("--memory", type=gibibytes, metavar="GIB", help="of each GPU, if it is not that of the usual model")
    add("--batch", type=count, required=True, help="the sequences in one step, on all GPUs together")
    add("--length", type=count, required=True, help="the tokens in a sequence, such as 8192 or 8k")
    add("--dtype", type=dtype, default="bfloat16", help="of products; weights are stored in float32. Default: bfloat16")
    add("--grad-reduce-dtype", type=dtype, default="float32", metavar="DTYPE", help="default: float32")
    add("--compile", action="store_true", help="plan for torch.compile")
    add("--optimizer", default="adamw", help="adam, adamw (the default), 'foreach adamw', sgd or momentum")
    add("--mesh", type=sizes, help="fixes the sizes of some axes, as in tp=8,pp=1")
    add("--tries", type=count, help="how many strategies to plan")
    add("--choice", type=int, default=0, metavar="ROW", help="the row of the table whose code is printed. Default: 0")
    return parser


def report(args: argparse.Namespace) -> str:
    cluster = Cluster(args.gpu, args.nodes, args.gpus_per_node, **({"memory": args.memory} if args.memory else {}))
    optimizer, source = optimizer_name(args.optimizer), located(args.model)
    model = build(source)
    ids = torch.zeros(args.batch, args.length, dtype=torch.int64, device="meta")
    options = {"param_dtype": args.dtype, "grad_reduce_dtype": args.grad_reduce_dtype}
    options = ({} if set(options.values()) == {torch.float32} else options) | (
        {"compile": True} if args.compile else {}
    )
    batch = {"input_ids": ids, "labels": ids}
    if args.length > (longest := getattr(model.config, "max_position_embeddings", None) or args.length):
        what = f"The model's config has only {longest:,} positions. A table of positions must be made longer."
        print(what, file=sys.stderr)
    choices = search(model, batch, cluster, optimizer=optimizer, mesh=args.mesh, tries=args.tries, **options)
    if not 0 <= args.choice < len(choices):
        raise ShardTypeError(f"--choice must be from 0 to {len(choices) - 1}, but is {args.choice}.")
    table = table_text(choices._table(max(args.choice + 1, 10)))
    imports, mesh, rest = choices[args.choice].code().partition("\nmesh = ")
    code = f"{imports.rstrip()}\nimport transformers\n\n{building_code(source, model)}\n{mesh}{rest}"
    return "\n".join([table, "", code, "", "", "model.init_weights()  # Or load a checkpoint."])


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        print(report(args))
        return 0
    except KeyboardInterrupt:
        return 130
    except ShardTypeError as error:
        # The line of code that an error shows is of no use here, unless it is the model's.
        message = re.sub(r"\n  (<frozen runpy>|runpy\.py):\d+.*", "", str(error))
    except Exception as error:
        message = f"The model cannot be planned with this batch. It raised {type(error).__name__}: {error}"
    print(message, file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
