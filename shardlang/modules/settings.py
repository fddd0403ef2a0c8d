"""The arguments of `parallelize` and `shard_module`, checked and parsed."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import trees
from shardlang.api.shard_fn import check_dtype, shard_fn
from shardlang.api.values import outside_a_trace
from shardlang.errors import refuse
from shardlang.modules.patterns import match_inputs
from shardlang.runtime.mesh import Mesh, required_mesh


@attrs.frozen(eq=False)
class Settings:
    """How a module is to run on a mesh."""

    mesh: Mesh
    types: Mapping[str, Any]
    """Patterns and their types, as the user wrote them."""
    inputs: Mapping[str, Any]
    """A pytree prefix of `Type`s for each argument of `forward` that has any."""
    fsdp: tuple[str, ...]
    options: Mapping[str, Any]
    """Those of `shard_fn`, and `param_dtype` and `remat`."""
    pipeline: Any = None

    @staticmethod
    def of(caller: str, module: Any, types: Any, inputs: Any, fsdp: Any, mesh: Any, options: Any) -> Settings:
        outside_a_trace(caller)
        if not isinstance(module, nn.Module):
            raise refuse(f"sl.{caller} takes an nn.Module, but got a {type(module).__name__}.", "Use sl.shard_fn.")
        if any(kind.__name__ == "FSDPModule" for part in module.modules() for kind in type(part).__mro__):
            advice = "Shard a module that has not been through fully_shard, and give it this one's state_dict()."
            raise refuse(f"sl.{caller} cannot take a module that FSDP2 runs.", advice)
        if odd := {"in_types", "out_types"} & options.keys():
            raise refuse(f"sl.{caller} has no {min(odd)}.", 'Use inputs=, or {"": "<in> -> <out>"} in types.')
        # A bad option is refused before any weight has moved.
        check_dtype("param_dtype", options.get("param_dtype"))
        shard_fn(lambda: None, **(_for_function(options) if caller == "parallelize" else options))
        types = {} if types is None else dict(types) if isinstance(types, Mapping) else types
        typed = match_inputs(module, {} if inputs is None else inputs)
        return Settings(required_mesh(mesh), types, typed, _axes(fsdp), options)

    @property
    def function_options(self) -> dict[str, Any]:
        """The options of the `shard_fn` that runs the module."""
        return _for_function(self.options)

    @property
    def param_dtype(self) -> torch.dtype | None:
        return self.options.get("param_dtype")

    @functools.cached_property
    def batch_axes(self) -> dict[str, str]:
        """The axes along which each rank has data of its own, each with its kind: `S` or `V`."""
        entries = [entry for wanted in trees.leaves(self.inputs) if wanted for entry in wanted.entries]
        return {axis.casefold(): placement.kind for axis, placement in entries if placement.kind in "SV"}

    @functools.cached_property
    def varying_axes(self) -> tuple[str, ...]:
        """The axes of the mesh along which `inputs` says `V`, so that each rank has a batch of its own."""
        grid = self.mesh.backend.shape
        return tuple(axis for axis in grid.axes if self.batch_axes.get(axis.casefold()) == "V")

    @functools.cached_property
    def piece_axes(self) -> tuple[str, ...]:
        """The `varying_axes` on real ranks, where a plain tensor is this process's piece along them."""
        return self.varying_axes if self.mesh.backend.kind == "distributed" else ()

    def __deepcopy__(self, memo: Any) -> Settings:
        return self


def _for_function(options: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in options.items() if name not in ("param_dtype", "remat")}
    if own.get("grad_reduce_dtype") is None and options.get("param_dtype") is not None:
        own["grad_reduce_dtype"] = own.get("reduce_dtype") or options["param_dtype"]
    return own


def _axes(fsdp: str | Sequence[str] | None) -> tuple[str, ...]:
    names = re.findall(r"[^\s,]+", fsdp) if isinstance(fsdp, str) else () if fsdp is None else fsdp
    if not isinstance(names, tuple | list) or not all(isinstance(n, str) and n.strip().isidentifier() for n in names):
        raise refuse(f"fsdp names mesh axes, but is {fsdp!r}.", 'It reads like fsdp="dp" or fsdp=("dp", "cp").')
    return tuple(dict.fromkeys(name.strip().casefold() for name in names))
