"""Names each collective in PyTorch's profiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.profiler import record_function

from shardlang.communication.autograd_functions import Runner, Wait
from shardlang.communication.bucket_buffer import Tensors
from shardlang.compat import is_profiling


class Labelled(Runner):
    """Runs a collective in a range that has its bucket's label. Each phase asks, since one alone may be profiled."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.buckets)
        self._run, self._start, self._label = runner.__call__, runner.start, runner.buckets[0].label

    def __call__(self, tensors: Tensors) -> Tensors:
        return _within(self._label, self._run, tensors) if is_profiling() else self._run(tensors)

    def start(self, tensors: Tensors) -> Wait:
        if not is_profiling():
            return self._start(tensors)
        return functools.partial(_within, f"wait for {self._label}", _within(self._label, self._start, tensors))


def labelled(runner: Runner) -> Runner:
    return Labelled(runner) if runner.buckets[0].label else runner


def _within(label: str, function: Callable[..., Any], *args: Any) -> Any:
    with record_function(label):
        return function(*args)
