"""Writes a choice as a Python program."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from shardlang.planner.batches import GlobalBatch
from shardlang.planner.losses import Labels
from shardlang.planner.strategies import Pipeline, Strategy
from shardlang.planner.workload import Workload

_OPTIMIZERS = {
    "adam": "Adam(model.parameters(), fused=True)",
    "adamw": "AdamW(model.parameters(), fused=True)",
    "foreach adam": "Adam(model.parameters(), foreach=True)",
    "foreach adamw": "AdamW(model.parameters(), foreach=True)",
    "sgd": "SGD(model.parameters())",
    "momentum": "SGD(model.parameters(), momentum=0.9)",
}
_WIDTH = 110


def literal(x: Any, indent: int = 0) -> str:
    """Python source for an option's value, on several lines if it is long."""
    if isinstance(x, str):
        return json.dumps(x, ensure_ascii=False) if x.isprintable() else repr(x)
    if isinstance(x, Mapping):
        items, brackets = [f"{literal(key)}: {literal(value, indent + 4)}" for key, value in x.items()], "{}"
    elif isinstance(x, list | tuple):
        items, brackets = list(map(literal, x)), "[]" if isinstance(x, list) else "()"
    else:
        return repr(x)
    line = ", ".join(items) + "," * (brackets == "()" and len(items) == 1)
    if indent + len(line) > _WIDTH - 20:
        line = "".join(f"\n{' ' * (indent + 4)}{item}," for item in items) + "\n" + " " * indent
    return brackets[0] + line + brackets[1]


def program(
    workload: Workload,
    strategy: Strategy,
    pipeline: Pipeline | None,
    options: Mapping[str, Any],
    optimizer: str,
    backend: str,
) -> str:
    """Code that parallelises `model`, and defines `train_step(batch)`."""
    lines = ["import torch", "import shardlang as sl", "", f"mesh = sl.Mesh.{backend}({literal(strategy.mesh)})"]
    lines += ["model = sl.parallelize(", "    model,", "    mesh=mesh,"]
    lines += [*(f"    {name}={literal(value, 4)}," for name, value in options.items()), ")"]
    lines += [f"optimizer = torch.optim.{_OPTIMIZERS[optimizer]}"] if optimizer in _OPTIMIZERS else []
    body = [f'"""Every process passes the same {workload.batch.rows:,} rows. Returns their loss."""']
    body += _passes(workload, strategy, pipeline)
    body += ["optimizer.step()", "optimizer.zero_grad()"] if optimizer in _OPTIMIZERS else []
    body += ["return sum(losses)"]
    return "\n".join([*lines, "", "", "def train_step(batch):", *(f"    {line}".rstrip() for line in body)])


def _passes(workload: Workload, strategy: Strategy, pipeline: Pipeline | None) -> list[str]:
    batch, loss, count = workload.batch, workload.loss, strategy.microbatches
    arguments = ", ".join(["*part" if batch.by_position else "**part", *(f"{k}={v}" for k, v in batch.added.items())])
    value, lines, parts = f"model({arguments}){loss.code}", [""], [f"parts = {_parts(batch, count)}"]
    if not loss.is_scalar:
        value += ".float().square().mean()"
    if count > 1:
        labels = loss.reduction if isinstance(loss.reduction, Labels) else None
        name, argument = ("labels", labels.argument) if labels else ("rows", batch.split[0])
        x = f"part[{literal(list(batch.arguments).index(argument) if batch.by_position else argument)}]"
        x += f"[:, {labels.start}:]" if labels and labels.start else ""
        counted = f"int(({x} != {labels.ignored}).sum())" if labels else f"len({x})"
        lines += [f"def {name}(part):", f"    return {counted}", ""]
        parts += [f"parts = [part for part in parts if {name}(part)]"]
        if loss.reduction != "sum":
            value += f" * ({name}(part) / total)"
            parts += [f"total = {name}(batch)"]
    lines += [
        "def loss(part):",
        f"    return {value}" + "  # Put your own loss here." * (not loss.is_scalar),
        "",
        *parts,
    ]
    if strategy.sums_once:
        return [*lines, f"losses = sl.accumulate(loss{f', {literal(pipeline.schedule)}' if pipeline else ''})(parts)"]
    loop = ["for part in parts:", "    share = loss(part)", "    share.backward()", "    losses.append(share.detach())"]
    return [*lines, "# Each backward sums its gradients over ranks, so that they stay sharded.", "losses = []", *loop]


def _parts(batch: GlobalBatch, count: int) -> str:
    if count == 1:
        return "[batch]"
    chunk, all_split = f"x.tensor_split({count})[i]", len(batch.split) == len(batch.arguments)
    if batch.by_position:
        places = tuple(at for at, name in enumerate(batch.arguments) if name in batch.split)
        each = (
            f"{chunk} for x in batch"
            if all_split
            else f"{chunk} if at in {places} else x for at, x in enumerate(batch)"
        )
        return f"[[{each}] for i in range({count})]"
    chunk += "" if all_split else f" if name in [{', '.join(map(literal, batch.split))}] else x"
    return f"[{{name: {chunk} for name, x in batch.items()}} for i in range({count})]"
