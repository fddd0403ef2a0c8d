"""`ShardedModule`: an `nn.Module`, as it is, under a `shard_fn`."""

from __future__ import annotations

import copy
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import attrs
import torch

from shardlang.api.local_tensors import is_split, local_tensors
from shardlang.api.plan import Plan
from shardlang.checkpoint import (
    distributed_checkpoint,
    optimizer_state,
    safetensors_loading,
    state_dicts,
    training_state,
)
from shardlang.errors import refuse
from shardlang.language.types import Type
from shardlang.modules.forward import Forward
from shardlang.modules.originals import OriginalWatcher
from shardlang.modules.settings import Settings
from shardlang.modules.traced_call import TracedCall
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.builder import active

Path = str | os.PathLike[str]
_TORCH_CLIPPING = "torch.nn.utils.clip_grad", "clip_grad_norm_"


class ShardedModule:
    """A module on a mesh, from `sl.shard_module`. Call it as the module; its tensor results are `Sharded`.

    `module` is the original, which gives the code and the settings, and whose own weights are never read again.
    `params` maps names to `Sharded` parameters, and `sharded_buffers` does the same for buffers.
    """

    def __init__(self, forward: Forward, settings: Settings) -> None:
        # The guards of a shard_fn that calls this one find the module through `__wrapped__`.
        self.module = self.__wrapped__ = forward.module
        self.mesh = settings.mesh
        self.params: dict[str, Sharded] = {w.names[0]: w.value for w in forward.weights if not w.is_buffer}
        self.sharded_buffers: dict[str, Sharded] = {w.names[0]: w.value for w in forward.weights if w.is_buffer}
        self._forward, self._settings = forward, settings
        self._original = original = OriginalWatcher(forward)

        def describe() -> Forward:
            original.traced = True
            return forward

        self._call = TracedCall(forward.module, forward.module, describe, settings)
        self._maybe_blank = [weight for weight in forward.weights if weight.is_blank]
        self._values = self._listed()

    def _listed(self) -> list[Sharded]:
        return [*self.params.values(), *self.sharded_buffers.values()]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not all(map(operator.is_, self._listed(), self._values)):
            advice = "Copy the new value in with load_state_dict(..., strict=False)."
            raise refuse("An entry of params or sharded_buffers has been replaced, which forward cannot see.", advice)
        if self._maybe_blank:
            state_dicts.require_loaded(self._maybe_blank)
            self._maybe_blank = []
        result = self._call(args, kwargs)
        if active.trace is None:
            self._original.check()
        return result

    forward = __call__

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The `Plan` of this call, without running or communicating anything."""
        return self._call.plan(args, kwargs)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode."""
        return self.module.training

    def train(self, mode: bool = True) -> ShardedModule:
        """Sets the mode of the module, and returns this one."""
        self.module.train(mode)
        return self

    def eval(self) -> ShardedModule:
        """The same as `train(False)`."""
        return self.train(False)

    def parameters(self) -> Iterator[torch.Tensor]:
        """This process's tensors of every parameter, for an elementwise optimiser of `torch.optim`."""
        reader = sys._getframe(1)
        clips = (reader.f_globals.get("__name__"), reader.f_code.co_name) == _TORCH_CLIPPING
        if clips and any(is_split(value) or len(value.shards) > 1 for value in self.params.values()):
            what = "PyTorch's clip_grad_norm_ would take the norm of this process's shards, not of the gradients."
            raise refuse(what, "Use sl.clip_grad_norm_, with the same arguments.")
        yield from local_tensors(self.params)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """`parameters()` with their names. On a simulated mesh a name comes once for each rank."""
        return ((name, tensor) for name, value in self.params.items() for tensor in local_tensors(value))

    def buffers(self) -> Iterator[torch.Tensor]:
        """This process's tensors of every buffer."""
        return iter(local_tensors(self.sharded_buffers))

    def get_parameter(self, name: str) -> Sharded:
        """A parameter by any of its names. `params` has a tied one under its first name only."""
        return state_dicts.find([weight for weight in self._forward.weights if not weight.is_buffer], name).value

    def requires_grad_(self, requires_grad: bool = True) -> ShardedModule:
        """Freezes or thaws every parameter, and returns this module."""
        for value in self.params.values():
            value.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradient of every parameter."""
        for tensor in self.parameters():
            tensor.grad = None if set_to_none or tensor.grad is None else tensor.grad.detach().zero_()

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Views of the shards, which `torch.distributed.checkpoint` saves from and loads into."""
        return state_dicts.views(self._forward.weights)

    def full_state_dict(self, device: str | torch.device = "cpu") -> dict[str, torch.Tensor]:
        """Whole copies of the weights, which load into the original module. Every rank must call it."""
        return state_dicts.whole(self._forward.weights, device)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> state_dicts.Mismatch:
        """Copies in whole tensors, or sharded ones from any layout and mesh. Every rank must call it."""
        return state_dicts.load(self._forward.weights, state_dict, strict)

    def load_safetensors(
        self, path: Path, strict: bool = True, rename: Callable[[str], str] | None = None
    ) -> state_dicts.Mismatch:
        """Reads this process's share from a safetensors file, or a folder of them.

        With `strict`, a weight that the files lack is an error. What else they hold is only listed in the result.
        `rename` gives the module's name for each name in the files.
        """
        prefix = getattr(self.module, "base_model_prefix", "")
        weights = {name: weight.value for weight in self._forward.weights for name in weight.saved_as}
        return safetensors_loading.load(weights, path, prefix, strict, rename)

    def optimizer_state_dict(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The optimiser's state by parameter name, in a form that `torch.distributed.checkpoint` can reshard."""
        return optimizer_state.state_dict(self.params, optimizer)

    def load_optimizer_state_dict(self, optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]) -> None:
        """Gives the optimiser the state of an `optimizer_state_dict` from any layout. Every rank must call it."""
        optimizer_state.load_state_dict(self.params, optimizer, state_dict)

    def random_state_dict(self) -> dict[str, Any]:
        """The state of the mesh's random streams, which is the same in every process."""
        return distributed_checkpoint.random_state(self.mesh)

    def load_random_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues the random streams from a `random_state_dict`."""
        distributed_checkpoint.load_random_state(self.mesh, state_dict)

    def save_checkpoint(
        self, folder: Path, optimizer: training_state.Optimizers = None, extra: Any = None, keep: int = 2
    ) -> str:
        """Saves weights, optimiser, random state and a picklable `extra` in a new subfolder, and returns its path.

        Only once that is complete are all but the newest `keep` removed. Every rank must call it.
        """
        state = training_state.ModuleState.of_weights(self._forward.weights, self.mesh)
        return training_state.save(state, folder, optimizer, extra, keep)

    def load_checkpoint(self, folder: Path, optimizer: training_state.Optimizers = None) -> Any:
        """Loads a distributed checkpoint, or the newest complete one in a folder, and returns its `extra`."""
        state = training_state.ModuleState.of_weights(self._forward.weights, self.mesh)
        return training_state.load(state, folder, optimizer)

    def __deepcopy__(self, memo: Any) -> ShardedModule:
        state_dicts.require_loaded(self._forward.weights)
        weights = [attrs.evolve(w, value=copy.deepcopy(w.value, memo), from_meta=False) for w in self._forward.weights]
        forward = attrs.evolve(self._forward, module=copy.deepcopy(self.module, memo), weights=weights)
        return ShardedModule(forward, self._settings)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise refuse("A ShardedModule cannot be pickled.", "Use save_checkpoint, or save its full_state_dict().")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "module" or not hasattr(self.module, name):
            raise AttributeError(f"'ShardedModule' object has no attribute {name!r}")
        found = getattr(self.module, name)
        if name == "device":
            return self.mesh.device
        if callable(found) or isinstance(found, torch.Tensor):
            raise AttributeError(
                f"A ShardedModule has no {name!r}. Its weights are in .params, on .mesh. "
                f".module.{name} is the original's, and does not see them."
            )
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        # A setting is read from the original, so it is written there too.
        is_setting = "_forward" in vars(self) and name not in vars(self) and name in vars(self.module)
        object.__setattr__(self.module if is_setting else self, name, value)

    def __repr__(self) -> str:
        counts: dict[tuple[str, Type], int] = {}
        for name, value in self.params.items():
            key = (re.sub(r"\b\d+\b", "*", name), value.type)
            counts[key] = counts.get(key, 0) + 1
        lines = [f"  {name}: {placed}" + f" x {n}" * (n > 1) for (name, placed), n in counts.items()]
        return "\n".join([f"ShardedModule({type(self.module).__name__} on {self.mesh})", *lines])
