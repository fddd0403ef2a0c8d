"""Teaches `Sharded` to the parts of `torch.distributed.checkpoint` that do not go through its tensor protocol.

The replacements change nothing for a state dict without a `Sharded`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import HuggingFaceStorageWriter, SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from shardlang import compat
from shardlang.errors import refuse
from shardlang.runtime.blank import require_filled
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec


def install() -> None:
    """Replaces the methods. Importing shardlang does it once."""
    for owner, name, replace in (
        (BlockingAsyncStager, "stage", _staging_shards),
        (compat.StateDictStager, "stage", _staging_shards),
        (HuggingFaceStorageWriter, "write_data", _writing_every_box),
    ):
        setattr(owner, name, replace(getattr(owner, name)))


def _staging_shards(stage: Callable[..., Any]) -> Callable[..., Any]:
    """An asynchronous save first copies each tensor's memory to the CPU. This gives it the shards to copy."""

    @functools.wraps(stage)
    def stage_shards(stager: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return _with_values(state_dict, stage(stager, _with_shards(state_dict), *args, **kwargs))

    return stage_shards


def _holds_sharded(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_holds_sharded, node.values() if isinstance(node, dict) else node))
    return isinstance(node, Sharded)


def _with_shards(node: Any) -> Any:
    if not _holds_sharded(node):
        return node
    if isinstance(node, Sharded):
        require_filled(node)
        return [shard.detach() for shard in node.shards]
    return {k: _with_shards(v) for k, v in node.items()} if isinstance(node, dict) else list(map(_with_shards, node))


def _with_values(node: Any, staged: Any) -> Any:
    if not _holds_sharded(node):
        return staged
    if isinstance(node, Sharded):
        spec = node.spec
        return Sharded(node.mesh, Spec.of(spec.backend, spec.layout, spec.shapes, spec.dtype, staged[0].device), staged)
    if isinstance(node, dict):
        return {key: _with_values(child, staged[key]) for key, child in node.items()}
    return list(map(_with_values, node, staged))


def _writing_every_box(write: Callable[..., Any]) -> Callable[..., Any]:
    """`HuggingFaceStorageWriter` puts a process's boxes in one file by their tensor's name, and so keeps only the last.

    This gives each tensor's second box another file, and so on, as if further processes had written them.
    """

    @functools.wraps(write)
    def write_data(writer: Any, plan: SavePlan, planner: SavePlanner) -> Any:
        by_name: dict[str, list[WriteItem]] = {}
        for item in plan.items:
            name, data = item.index.fqn, item.tensor_data
            by_name.setdefault(name, []).append(item)
            is_ours = isinstance(getattr(planner, "state_dict", {}).get(name), Sharded)
            if is_ours and data and data.chunk.sizes != data.size and not writer.save_distributed:
                what = f"{name} is split, and this HuggingFaceStorageWriter takes only whole tensors."
                raise refuse(what, "Give it save_distributed=True and enable_consolidation=True.")
        if len(by_name) == len(plan.items) or not writer.save_distributed:
            return write(writer, plan, planner)
        results = []
        for number, items in enumerate(itertools.zip_longest(*by_name.values())):
            # The index only names the file, and no job has a million processes.
            names = {**plan.storage_data, "shard_index": plan.storage_data["shard_index"] + number * 10**6}
            part = dataclasses.replace(plan, items=list(filter(None, items)), storage_data=names)
            results += write(writer, part, planner).wait()
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(results)
        return done

    return write_data
