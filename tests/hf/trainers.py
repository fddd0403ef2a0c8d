"""Tiny data for the Hugging Face trainers, and a comparison of a run on a mesh with the same run in one process."""

import os

import attrs
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import shardlang as sl
from shardlang.hf import TrainerMixin
from tests.modules.models import TENSOR_PARALLEL, build, llama

VOCABULARY = 37
GRID = {"dp": 2, "tp": 2}
TIMINGS = ("runtime", "per_second", "preparation_time")


def tokenizer():
    names = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def sequences(count, seed=0, longest=8):
    """Token ids, of many lengths."""
    random = np.random.default_rng(seed)
    return [random.integers(3, VOCABULARY, random.integers(2, longest + 1)).tolist() for _ in range(count)]


def tiny(mesh, make=llama, inputs=None, fsdp="dp", **changes):
    """A model of one layer: parallel on `mesh`, or plain if that is None."""
    model = build(make, torch.float32, num_hidden_layers=1, **changes)
    return model if mesh is None else sl.parallelize(model, TENSOR_PARALLEL[make], inputs, fsdp, mesh)


class OnOneDevice:
    """Keeps the plain trainer from using every GPU of the machine."""

    def create_accelerator_and_postprocess(self):
        self.args._n_gpu = min(self.args.n_gpu, 1)
        super().create_accelerator_and_postprocess()


def trainer_class(base, mesh):
    return type("Trainer", (OnOneDevice if mesh is None else TrainerMixin, base), {})


def arguments(folder, rows, kind=transformers.TrainingArguments, **changes):
    """`rows` is the batch size of one data rank."""
    settings = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "num_train_epochs": 1,
        "learning_rate": 1e-2,
        # Adam would hide a gradient of the wrong scale, and magnify the rounding of one that is nearly zero.
        "adam_epsilon": 1e-2,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "bf16": False,
    }
    return kind(os.fspath(folder), **settings | changes)


@attrs.frozen
class Run:
    """What a trainer logged, and the weights with which it ended."""

    logs: list
    weights: dict

    @staticmethod
    def of(trainer):
        logs = [{k: v for k, v in log.items() if not k.endswith(TIMINGS)} for log in trainer.state.log_history]
        whole = {n: p.full() if isinstance(p, sl.Sharded) else p for n, p in trainer.model.named_parameters()}
        return Run(logs, {name: weight.detach().cpu() for name, weight in whole.items()})

    def assert_same(self, expected, tolerance=2e-5):
        assert len(self.logs) == len(expected.logs) > 1
        for log, wanted in zip(self.logs, expected.logs):
            assert log == pytest.approx(wanted, rel=tolerance, abs=tolerance), (log, wanted)
        torch.testing.assert_close(self.weights, expected.weights, rtol=tolerance, atol=tolerance)


def on_real_ranks(function, shape, *args, **kwargs):
    return function(sl.Mesh.distributed(shape), *args, **kwargs)
