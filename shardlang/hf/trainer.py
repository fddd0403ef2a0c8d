"""`TrainerMixin`, which runs a Hugging Face trainer on a parallel model.

Every process runs the program that one process would run on the global batch. Only the calls of the model are split
over the mesh, so losses and metrics need no knowledge of it.
"""

from __future__ import annotations

import copy
import functools
import os
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardlang.api.broadcast import broadcast_
from shardlang.checkpoint import safetensors_writing, training_state
from shardlang.checkpoint.lazy_tensors import LazyTensor
from shardlang.errors import Source, refuse
from shardlang.hf.loading import load_weights
from shardlang.hf.saving import save_pretrained
from shardlang.hf.trainer_batches import BatchSplit, gathered, require_alike, tensors_of
from shardlang.hf.trainer_pipeline import PipelinedSteps
from shardlang.hf.trainer_trl import keeping_checkpointing, split_fused_head
from shardlang.modules.parallel import called_by_a_library, is_parallel, settings_of
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.sharded import Sharded

_Trainer: Any = object
"""Stands for the trainer that follows the mixin among a class's bases."""

_UNSUPPORTED = {
    "deepspeed": "the model is sharded already. Use fsdp= of sl.parallelize",
    "fsdp": "the model is sharded already. Use fsdp= of sl.parallelize",
    "parallelism_config": "the model has its own mesh. Give the axes to that",
    "torch_compile": "the model's forward is traced already. Use compile=True of sl.parallelize",
    "use_liger_kernel": "its kernels have no sharding rules",
    "auto_find_batch_size": "a rank that ran out of memory would start again while the others wait for it",
    "save_on_each_node": "the ranks write one checkpoint together, in a folder that all of them share",
}
_STEPS = ("training_step", "prediction_step", "compute_ref_log_probs")
"""The methods that are given a model and a batch. The last is DPO's."""
_OPTIMIZER_FOLDER = "optimizer"


class TrainerMixin(_Trainer):
    """Makes a trainer work on a model from `sl.parallelize`, with the results of one process on the global batch.

    Put it first, as in `class Trainer(TrainerMixin, transformers.Trainer)`, or before one of TRL's trainers.

    The rows of a batch are split over the axes that `inputs` names, or else over those of `fsdp` and any that `types`
    leaves unused. The `per_device_*_batch_size` arguments count the rows of one data rank, real or simulated.
    """

    args: Any
    pipeline_schedule: str = "1f1b"
    """If the model has stages, a step's `gradient_accumulation_steps` microbatches run under this schedule."""
    _pipelined: PipelinedSteps | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._refuse = functools.partial(refuse, source=Source.here())
        super().__init__(*args, **kwargs)
        self._train_batch_size = self._global_args().train_batch_size

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        from shardlang.hf.trainer_accelerator import MeshAccelerator

        if self.model is None or not is_parallel(self.model):
            advice = "Give it the result of sl.parallelize, and not a name or model_init."
            raise self._refuse("TrainerMixin needs a parallel model.", advice)
        self._mesh, self._split = settings_of(self.model).mesh, BatchSplit.of(self.model)
        _adapt_arguments(self.args, self._mesh, self._refuse)
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.accelerator.parallelism_config:
            what = "accelerate is configured to shard the model, which is sharded already."
            raise self._refuse(
                what, "Start the script with torchrun, or with an accelerate config for plain multi-GPU."
            )
        # The trainer makes its accelerator itself, with no way to choose the class.
        self.accelerator.__class__ = MeshAccelerator
        self.accelerator.trained_model = self.model
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        # On the instance, so that a subclass's own steps are covered too.
        for name in filter(functools.partial(hasattr, self), _STEPS):
            setattr(self, name, functools.partial(self._run_split, getattr(self, name)))
        if any(isinstance(p, Sharded) and p.spec.layout.stages for p in self.model.parameters()):
            self._pipelined = PipelinedSteps(self.training_step, self.accelerator, self.pipeline_schedule)
            self.training_step: Any = self._pipelined
        self._mesh.manual_seed(self.args.seed)
        # As DDP does, for a new head or adapter that each process initialised from a seed of its own.
        broadcast_([p for p in self.model.parameters() if p.requires_grad], mesh=self._mesh)
        split_fused_head()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Each shard is on its rank's device already."""

    def _global_args(self) -> Any:
        """The arguments with which one process would do the same."""
        if getattr(self.args, "is_global", False):
            return self.args
        args = copy.copy(self.args)
        args.is_global, args.distributed_state = True, None
        if not args.accelerator_config.split_batches:
            args.per_device_train_batch_size *= self._split.data_ranks
            args.per_device_eval_batch_size *= self._split.data_ranks
        return args

    def _as_one_process(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the trainer that works out batch sizes, seeds or sums from `self.args`."""
        before, self.args = self.args, self._global_args()
        try:
            return method(*args, **kwargs)
        finally:
            self.args = before

    def is_world_process_zero(self) -> bool:
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        return self.accelerator.is_local_main_process

    # Batches

    def get_train_dataloader(self) -> Any:
        return self._as_one_process(super().get_train_dataloader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._as_one_process(super().get_eval_dataloader, eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._as_one_process(super().get_test_dataloader, test_dataset)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        require_alike(batches, self._mesh)
        rows = max((len(x) for batch in batches for x in tensors_of(batch) if x.ndim > 1), default=None)
        if rows == 1 < self._split.data_ranks and self.state.global_step == 0:
            what = "The first batch has one row, so one data rank computes all of it. Use a collator that pads."
            warnings.warn(what, stacklevel=1)
        return batches, count

    def _run_split(self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs a step of the trainer, in which each call of a parallel model splits its arguments."""
        # A result for each row or token is cheaper to gather once than to compute with in shards. Logits stay split.
        finish = functools.partial(gathered, up_to=max((x.numel() for x in tensors_of(inputs)), default=0))
        with called_by_a_library(finish, self._split.inputs), keeping_checkpointing():
            return finish(step(model, inputs, *args, **kwargs))

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            if self._pipelined:
                self._pipelined.drop()

    def _maybe_log_save_evaluate(self, tr_loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if self._pipelined:
            # A callback may have ended the epoch within a step.
            tr_loss += self._pipelined.finish()
        super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        require_alike([inputs], self._mesh)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_one_process(super().evaluation_loop, *args, **kwargs)

    def store_flos(self) -> None:
        self._as_one_process(super().store_flos)

    # Saving and resuming

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        from transformers.trainer import TRAINING_ARGS_NAME

        folder = self.args.output_dir if output_dir is None else output_dir
        if hasattr(type(self.model), "save_pretrained"):
            save_pretrained(self.model, folder, state_dict=state_dict)
        else:
            _save_state_dict(self.model, pathlib.Path(folder), self._mesh)
        if self.is_world_process_zero():
            if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        self.accelerator.wait_for_everyone()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        # The first process finishes it, and removes older ones.
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        from transformers.trainer import SCHEDULER_NAME

        training_state.save(
            self._without_weights(), os.path.join(output_dir, _OPTIMIZER_FOLDER), self._optimizer(), None, 1
        )
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        from transformers.trainer import SCHEDULER_NAME

        if checkpoint is not None and os.path.isdir(folder := os.path.join(checkpoint, _OPTIMIZER_FOLDER)):
            training_state.load(self._without_weights(), folder, self._optimizer())
            self.lr_scheduler.load_state_dict(torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True))
        elif checkpoint is not None:
            # A trainer without the mixin wrote it, so the state is whole.
            super()._load_optimizer_and_scheduler(checkpoint)
            for parameter, state in self.optimizer.state.items():
                for key, entry in state.items():
                    if type(entry) is torch.Tensor and entry.ndim and entry.shape == parameter.shape:
                        state[key] = torch.empty_like(parameter, dtype=entry.dtype).copy_(entry)

    def _optimizer(self) -> Any:
        """The optimiser inside accelerate's wrapper."""
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _without_weights(self) -> training_state.ModuleState:
        """What the optimiser's checkpoint needs of the model, whose weights are saved in Hugging Face's format."""
        return training_state.ModuleState(self._mesh, {}, dict(self.model.named_parameters(remove_duplicate=False)))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.is_world_process_zero():
            self._as_one_process(super()._save_rng_state, output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._as_one_process(super()._load_rng_state, checkpoint)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        # This warns if the global batch is not the checkpoint's.
        return self._as_one_process(super()._init_training_state, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if hasattr(self.model, "peft_config"):
            super()._load_from_checkpoint(resume_from_checkpoint)
        else:
            load_weights(self.model, os.fspath(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
        # The first process may remove checkpoints next.
        self.accelerator.wait_for_everyone()


def _save_state_dict(module: nn.Module, folder: pathlib.Path, mesh: Mesh) -> None:
    """Writes a module that is not one of Hugging Face's as the trainer does: as one safetensors file."""

    def write(contents: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        lazy = {name: LazyTensor(each) for name, each in contents.items()}
        safetensors_writing.write(folder / "model.safetensors", lazy, {"format": "pt"})

    safetensors_writing.on_first_rank_with(module.state_dict(), mesh, write)


def _adapt_arguments(args: Any, mesh: Mesh, refuse: Callable[[str, str], Exception]) -> None:
    """Refuses the training arguments that cannot work on a mesh, and has the others use the mesh's device."""
    for name, cause in _UNSUPPORTED.items():
        if getattr(args, name, None):
            raise refuse(f"TrainerMixin cannot be used with {name}: {cause}.", f"Leave {name} out of the arguments.")
    if mesh.backend.kind == "abstract":
        raise refuse("A model on an abstract mesh holds no data to train.", "Use Mesh.simulated or Mesh.distributed.")
    if mesh.device.type == "cpu" and not args.use_cpu:
        # Without this, accelerate takes each process on a CPU for the only one, and all of them write the same files.
        args.use_cpu = True
        vars(args).pop("_setup_devices", None)
    if torch.empty(0, device=args.device).device != mesh.device:
        what = f"The trainer would put batches on {args.device}, but the model's mesh is on {mesh.device}."
        raise refuse(what, "Give the mesh that device, or leave use_cpu out.")
    if args.world_size != (processes := mesh.size // len(mesh.backend.ranks)):
        what = f"The trainer runs in {args.world_size} processes, but the model's mesh, {mesh}, runs in {processes}."
        raise refuse(what, "Under torchrun, use a Mesh.distributed of all the processes.")
    # With several GPUs in one process, the trainer would use nn.DataParallel.
    args._n_gpu = min(args.n_gpu, 1)
