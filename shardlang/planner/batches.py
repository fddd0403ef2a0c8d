"""The global batch of a search: which of its tensors have rows, and how a mesh and microbatches split those."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardlang import trees
from shardlang.errors import refuse
from shardlang.modules.patterns import positional_names
from shardlang.planner.abstract import Batch, arguments_of

_FEWEST_QUERIES = 256
"""In one call of an attention kernel, under context parallelism."""


class GlobalBatch:
    """Dimension 0 of its first tensor counts the rows, and dimension 1 the tokens, if there are any."""

    def __init__(self, module: nn.Module, batch: Batch) -> None:
        args, kwargs = arguments_of(batch)
        self.by_position = bool(args)
        names = positional_names(module.forward)
        if len(args) > len(names):
            what = f"batch has {len(args)} entries, but {type(module).__name__}.forward names {len(names)} arguments."
            raise refuse(what, "Types for inputs go by name, so each needs one.")
        self.arguments: dict[str, Any] = dict(zip(names, args)) | kwargs
        shapes = {name: x.shape for name, x in self.arguments.items() if torch.is_tensor(x) and x.ndim}
        if not shapes or not (first := next(iter(shapes.values())))[0]:
            raise refuse("batch has no tensor with rows.", "Pass a step's whole batch. It may be on the meta device.")
        self.rows, self.length = first[0], first[1] if len(first) > 1 else 1
        self.split = [name for name, shape in shapes.items() if shape[0] == self.rows]
        """The arguments that have a row for each example."""
        self.sequences = [name for name in self.split if shapes[name][1:2] == (self.length,)]
        for name in self.arguments.keys() - shapes.keys():
            if any(torch.is_tensor(x) and x.shape[:1] == (self.rows,) for x in trees.leaves(self.arguments[name])):
                what = f"The argument {name!r} holds tensors with rows inside a {type(self.arguments[name]).__name__}."
                raise refuse(what, "The search splits only tensors that are arguments themselves.")
        takes_cache = "use_cache" in inspect.signature(module.forward).parameters or hasattr(
            getattr(module, "config", None), "use_cache"
        )
        self.added = {"use_cache": False} if takes_cache and "use_cache" not in self.arguments else {}
        """A training step has no use for a cache of keys and values."""

    def part(self, count: int, index: int = 0) -> dict[str, Any]:
        """One of `count` microbatches."""
        return {name: x.chunk(count)[index] if name in self.split else x for name, x in self.arguments.items()}

    def call(self, module: nn.Module, arguments: Mapping[str, Any]) -> Any:
        if self.by_position:
            return module(*arguments.values(), **self.added)
        return module(**arguments, **self.added)

    def inputs(self, mesh: Mapping[str, int]) -> dict[str, str]:
        """The `inputs` of `parallelize`."""
        rows, tokens = [f"{axis}: S(0)" for axis in ("dp", "ep") if axis in mesh], []
        if "cp" in mesh:
            fitting = (n for n in (8, 4, 2) if self.length % n == 0 and self.length >= n * mesh["cp"] * _FEWEST_QUERIES)
            blocks = next(fitting, 1)
            tokens = [f"cp: S(1, blocks={blocks})" if blocks > 1 else "cp: S(1)"]
        entries = {name: rows + tokens * (name in self.sequences) for name in self.split}
        return {name: f"<{', '.join(own)}>" for name, own in entries.items() if own}
