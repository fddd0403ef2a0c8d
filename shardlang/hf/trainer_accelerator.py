"""The `Accelerator` of a trainer for a parallel model. This module needs accelerate, so it is imported late."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import accelerate
import torch
from torch import nn

from shardlang import trees
from shardlang.api.clipping import clip_grad_norm_
from shardlang.api.no_sync import no_sync
from shardlang.hf.trainer_batches import gathered
from shardlang.modules.parallel import is_parallel, part_of
from shardlang.modules.parallelize import parallelize


class MeshAccelerator(accelerate.Accelerator):
    """Treats the whole mesh as one process, so that it splits no data, scales no loss and wraps no model.

    What tells the processes apart stays as it is: `is_main_process`, `wait_for_everyone` and `print`.
    """

    num_processes = 1
    process_index = 0
    dispatch_batches = False
    trained_model: nn.Module

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not is_parallel(model):
            _parallelize_like(model, self.trained_model)
        # This leaves only autocast.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """The trainer puts this around every microbatch of a step but the last, unless `sync_each_batch` is set."""
        return no_sync()

    def clip_grad_norm_(self, parameters: Iterable[Any], max_norm: float, norm_type: float = 2) -> torch.Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(list(parameters), max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        return gathered(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        # accelerate would gather objects from every process, each of which has them all.
        if use_gather_object or not all(map(torch.is_tensor, trees.leaves(input_data))):
            return gathered(input_data)
        return super().gather_for_metrics(input_data)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return gathered(tensor)


def _parallelize_like(module: nn.Module, model: nn.Module) -> None:
    """Puts a second model, such as DPO's reference, on the mesh. One of another class is split only by `fsdp`."""
    part = next(filter(None, map(part_of, model.modules())))
    settings, alike = part.settings, type(module) is type(part.module)
    types, inputs, pipeline = (settings.types, settings.inputs, settings.pipeline) if alike else (None, None, None)
    options = {name: value for name, value in settings.options.items() if alike or name != "remat"}
    parallelize(module, types, inputs, settings.fsdp, settings.mesh, pipeline, **options)
