"""Warns when the original's weights change after `shard_module` has copied them, since the copy does not follow."""

from __future__ import annotations

import warnings
import weakref

import torch
from torch import nn

from shardlang import compat
from shardlang.communication.chunking import chunk_of
from shardlang.errors import Source
from shardlang.modules.forward import Forward
from shardlang.modules.weights import named_tensors
from shardlang.runtime.sharded import Sharded

_SAMPLED = 16


class OriginalWatcher:
    """Compares version counters in each call, and a few values of each parameter after each trace.

    The values catch a write through `.data`, which no counter sees. `merge_adapter` makes one, and causes a trace.
    """

    __slots__ = ("_forward", "_parameters", "_samples", "_versions", "_warned", "traced")

    def __init__(self, forward: Forward) -> None:
        self._forward, self._warned, self.traced = forward, False, False
        self._samples: dict[str, str] = {}
        self._changed()

    def check(self) -> None:
        if self._warned or (not self.traced and self._versions == self._versions_now()):
            return
        self.traced = False
        # Loading `full_state_dict()` into the original, in order to export it, is no mistake.
        name = next((name for name, original, value in self._changed() if not _equal(original, value)), None)
        if name is not None:
            self._warned, source = True, Source.here()
            message = (
                f"The original module's {name} has changed since sl.shard_module copied it, and the sharded module "
                "does not see that. Use sl.parallelize, which shards the module itself."
            )
            warnings.warn_explicit(message, UserWarning, source.file, source.line)

    def _versions_now(self) -> list[int | None]:
        return [None if (p := held()) is None else compat.version(p) for held in self._parameters]

    def _changed(self) -> list[tuple[str, torch.Tensor, Sharded]]:
        """Each parameter that has changed since the last look, with its name and its sharded copy."""
        originals = named_tensors(self._forward.module)
        pairs = [(w.names[0], originals.get(w.names[0]), w.value) for w in self._forward.weights if not w.is_buffer]
        found = [
            (n, p, value) for n, p, value in pairs if type(p) is nn.Parameter and not (p.is_meta or p.is_inference())
        ]
        self._parameters = [weakref.ref(parameter) for _, parameter, _ in found]
        self._versions = self._versions_now()
        before, self._samples = self._samples, {name: _sample(parameter) for name, parameter, _ in found}
        return [entry for entry in found if before.get(entry[0]) != self._samples[entry[0]]]


def _sample(parameter: torch.Tensor) -> str:
    values = parameter.detach().flatten()[:: parameter.numel() // _SAMPLED + 1]
    return repr((compat.version(parameter), values.tolist()))


def _equal(original: torch.Tensor, value: Sharded) -> bool:
    """Whether this process's shards are chunks of `original`. It does not communicate."""
    chunks = (chunk_of(original.detach(), value.spec.layout, coords) for coords in value.spec.backend.coords)
    return value.device.type == "meta" or (
        original.shape == value.shape
        and all(shard.equal(chunk.to(shard)) for shard, chunk in zip(value.shards, chunks))
    )
