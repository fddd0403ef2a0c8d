"""Runs the microbatches of a trainer's step as one pipeline, although the trainer hands them over one at a time."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch

from shardlang.api.accumulate import schedule_named
from shardlang.api.deferred import Deferred, TooEarly
from shardlang.api.put_off import PutOff
from shardlang.hf.trainer_batches import gathered


class PipelinedSteps:
    """Wraps a trainer's `training_step`. Each call is deferred and returns 0, until the step's last runs them all."""

    def __init__(self, step: Callable[..., Any], accelerator: Any, schedule: str) -> None:
        self._step, self._accelerator, self._schedule = step, accelerator, schedule_named(schedule)
        self._in_turn = False
        self.drop()

    def drop(self) -> None:
        """Forgets the microbatches of a step that was interrupted."""
        self._waiting, self._losses = PutOff(self._schedule), list[Any]()

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._in_turn:
            try:
                return self._put_off(model, copy.copy(inputs), *args, **kwargs)
            except TooEarly as error:
                self._in_turn = True
                what = "The trainer reads a result before its step has run, so the stages will run in turn."
                warnings.warn(f"{what}\n{error}", stacklevel=1)
        return self.finish(self._step(model, inputs, *args, **kwargs))

    def _put_off(self, *args: Any, **kwargs: Any) -> Any:
        with self._waiting.recording(takes_backward=True) as recording:
            loss = self._step(*args, **kwargs)
        if recording.microbatch is not None:
            self._waiting.add(recording, recording.loss)
        if self._accelerator.sync_gradients or type(loss) is not Deferred:
            return self.finish(loss)
        self._losses.append(loss)
        return torch.zeros((), device=loss.device)

    def finish(self, *last: Any) -> Any:
        """Runs the deferred microbatches, and returns the sum of their losses, since the earlier calls returned 0."""
        losses, self._losses = [*self._losses, *last], []
        self._waiting.run()
        return sum(gathered(losses))
