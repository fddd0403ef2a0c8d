"""Compares inferred types with the tensor-parallel plan of each architecture that has one, and with Megatron-LM."""

import argparse
import collections
import contextlib
import fnmatch
import gc
import json
import pathlib
import sys
import textwrap
import warnings

import torch
import transformers

import shardlang as sl
from shardlang.hf.tp_plan import has_tp_plan
from shardlang.modules.patterns import type_for
from shardlang.modules.weights import attributes, tied
from shardlang.planner.abstract import meta_copy
from shardlang.planner.infer_types import TypeInference
from tests.architectures.batches import ROWS
from tests.architectures.building import ARCHITECTURES, build
from tests.architectures.configs import tiny_configs
from tests.architectures.isolation import reports_of

ROOT = pathlib.Path(__file__).parents[2]
KEPT, PAGE = ROOT / "build" / "inferred-types.json", ROOT / "docs" / "inferring-types.md"
START = "<!-- `python -m tests.planner.sweep --write` writes from here. -->"
RANKS = 2

MET = "no more collectives, and no more weights on a rank"
SPLITS_MORE = "more collectives, only for blocks that the own plan leaves whole"
SPLITS_LESS = "no more collectives, but more weights on a rank"
MORE = "more collectives for another reason"
FAILED = "`infer_types` or its plan failed"
NOT_PLANNED = "the own plan cannot be planned without values"

Megatron = collections.namedtuple("Megatron", "blocks cross_attention lookups has_vocabulary")
MEGATRON = {
    "gpt2": Megatron(2, 0, 1, True),
    "bert": Megatron(2, 0, 1, True),
    "t5": Megatron(5, 1, 2, True),
    "vit": Megatron(2, 0, 0, False),
    "whisper": Megatron(5, 1, 1, True),
}
"""For one layer, or one each of encoder and decoder: its attentions and MLPs, and how many of them read the encoder."""


def megatron_count(name, layers):
    """An all-reduce in each direction for each block, one more in backward for the encoder's output in each
    cross-attention, one for each lookup of tokens, and for the head one in backward and three in the loss."""
    own = MEGATRON[name]
    return layers * (2 * own.blocks + own.cross_attention) + own.lookups + 4 * own.has_vocabulary


def measure(model, batch, types):
    """The number of collectives in forward and backward, and the bytes of the first rank's parameters."""
    copied = sl.parallelize(meta_copy(model), types, mesh=sl.Mesh.abstract({"tp": RANKS}))
    held = sum(parameter.shards[0].nbytes for parameter in copied.parameters())
    return len(sl.plan(copied, **batch).collectives), held


def on_the_same_blocks(inference, model, own):
    """The inferred types of those blocks in which the own plan splits a weight."""
    groups = [[attribute.name for attribute in group] for group in tied(attributes(model))]
    theirs = {group[0] for group in groups if any("tp" in (type_for(name, own) or ()) for name in group)}
    names = inference.graph.names
    blocks = [b for b in inference.tensor_parallel.blocks(RANKS, True) if any(names[w][0] in theirs for w in b.weights)]
    return {names[weight][0]: f"<tp: {placement}>" for b in blocks for weight, placement in b.weights.items()}


def compare(name):
    """Yields what is known so far. Before each step comes the verdict that stands if the process dies in it."""
    layers = 2 if name in MEGATRON else 1
    try:
        model, batch, _ = build(name, layers)
    except Exception:
        return
    if name not in MEGATRON and not has_tp_plan(model):
        return
    batch = batch(ROWS)
    try:
        if name not in MEGATRON:
            yield {"verdict": NOT_PLANNED}
            own = sl.types_from_tp_plan(model)
            yield {"own": (theirs := measure(model.eval(), batch, own))}
        yield {"verdict": FAILED, "whole": sum(parameter.nbytes for parameter in model.parameters())}
        inference = TypeInference(model, batch)
        types = inference.types(size=RANKS)
        yield {"ours": (ours := measure(model, batch, types)), "types": types}
        if name in MEGATRON:
            yield {"megatron": (count := megatron_count(name, layers)), "verdict": MET if ours[0] <= count else MORE}
        elif ours[0] <= theirs[0]:
            yield {"verdict": MET if ours[1] <= theirs[1] else SPLITS_LESS}
        else:
            same = measure(model, batch, on_the_same_blocks(inference, model, own))
            splits_more = same[0] <= theirs[0] and ours[1] < theirs[1]
            yield {"same blocks": same, "verdict": SPLITS_MORE if splits_more else MORE}
    except Exception as error:
        yield {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}


def may_have_a_plan(name):
    """Whether the class or a config names a plan, which is much quicker to ask than to build the model."""

    def names_one(config):
        inner = (getattr(config, key, None) for key in config.sub_configs)
        return config.base_model_tp_plan or any(names_one(c) for c in inner if hasattr(c, "sub_configs"))

    with contextlib.suppress(Exception):
        model_class = getattr(transformers, ARCHITECTURES[name][0])
        return bool(model_class._tp_plan or names_one(next(iter(tiny_configs(name, 1, {})))()))
    return True


def line_of(name, result):
    if "ours" not in result:
        return f"| `{name}` | {result.get('error', 'Its process was stopped.')} | | | |"
    (ours, held), (own, own_held) = result["ours"], result["own"]
    return f"| `{name}` | {ours} | {own} | {held / result['whole']:.1%} | {own_held / result['whole']:.1%} |"


def report(results):
    planned = {name: result for name, result in results.items() if name not in MEGATRON}
    lines = [f"These are the results with transformers {transformers.__version__} and torch {torch.__version__}.", ""]
    lines += ["| model | collectives | Megatron-LM's | a rank's share of the weights |", "|---|--:|--:|--:|"]
    for name, result in results.items():
        if "megatron" in result:
            count, held = result["ours"]
            lines.append(f"| `{name}` | {count} | {result['megatron']} | {held / result['whole']:.1%} |")
    verdicts = (MET, SPLITS_MORE, SPLITS_LESS, MORE, FAILED, NOT_PLANNED)
    names = {verdict: [name for name in planned if planned[name]["verdict"] == verdict] for verdict in verdicts}
    lines += ["", f"| of {len(planned)} architectures with a plan of their own | count |", "|---|--:|"]
    lines += [f"| {verdict} | {len(names[verdict])} |" for verdict in verdicts]
    for verdict in filter(names.get, verdicts[1:]):
        lines += ["", f"### {verdict[0].upper()}{verdict[1:]}", ""]
        if verdict in (SPLITS_MORE, NOT_PLANNED):
            lines += textwrap.wrap(", ".join(f"`{name}`" for name in names[verdict]), 120, break_on_hyphens=False)
        else:
            lines += ["| architecture | collectives | own plan's | a rank's share of the weights | own plan's |"]
            lines += ["|---|--:|--:|--:|--:|", *(line_of(name, planned[name]) for name in names[verdict])]
    return "\n".join(lines) + "\n"


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.planner.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as gpt2 or 'qwen*'; by default, all")
    parser.add_argument("--write", action="store_true", help="write these results and the kept ones into the manual")
    options = parser.parse_args(arguments)
    for pattern in options.names:
        if not fnmatch.filter(ARCHITECTURES, pattern):
            parser.error(f"no architecture matches {pattern!r}")
    names = [name for name in ARCHITECTURES if any(fnmatch.fnmatch(name, p) for p in options.names or "*")]
    if options.write and options.names and not KEPT.exists():
        parser.error("no results are kept yet, so --write needs a run of all architectures")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Each forked process then finds the common ops imported and cached, and copies no objects in a collection.
    list(compare("llama"))
    gc.freeze()
    gc.set_threshold(50_000)
    results = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    KEPT.parent.mkdir(exist_ok=True)
    for name in names:
        results.pop(name, None)
        if (name in MEGATRON or may_have_a_plan(name)) and "verdict" in (result := reports_of(compare, name)):
            results[name] = result
            shown = {key: result[key] for key in ("ours", "own", "megatron", "same blocks", "error") if key in result}
            print(f"{name}: {result['verdict']} {shown}", flush=True)
            KEPT.write_text(json.dumps(results, indent=1))
    if options.write:
        PAGE.write_text(f"{PAGE.read_text().partition(START)[0]}{START}\n\n{report(dict(sorted(results.items())))}")
    verdicts = {name: results[name]["verdict"] for name in names if name in results}
    return int(any(verdict != MET if name in MEGATRON else verdict == FAILED for name, verdict in verdicts.items()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
