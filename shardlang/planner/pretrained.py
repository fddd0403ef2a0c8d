"""Builds a language model of transformers on the meta device, from its config alone."""

from __future__ import annotations

import os
import pathlib
from typing import Any

import torch
from torch import nn

from shardlang.errors import ShardTypeError
from shardlang.planner.code import literal

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")


def located(model: str) -> str:
    """A file or a folder if there is one, and otherwise a name on the Hugging Face Hub."""
    model = model.strip()
    path = pathlib.Path(os.path.expanduser(model))
    if model and os.path.isdir(path) and not (path / "config.json").is_file():
        raise ShardTypeError(f"The folder {str(path)!r} has no config.json.")
    if model and os.path.exists(path):
        return str(path)
    if not model or model.startswith((".", "~", os.sep)) or model.endswith(".json"):
        raise ShardTypeError(f"There is no file or folder {model!r}.")
    return model.removeprefix("https://").removeprefix("huggingface.co/").rstrip("/")


def build(source: str) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise ShardTypeError('This command needs transformers: pip install "transformers>=5.27".') from None
    # transformers raises errors of many classes for a config that is missing, malformed or inconsistent.
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind = _model_class(transformers, config)
        with torch.device("meta"):
            return kind(config)
    except ShardTypeError:
        raise
    except Exception as error:
        advice = "Give a model's name on the Hugging Face Hub, or its config.json, or the folder that holds that."
        raise ShardTypeError(f"transformers cannot build {source!r}: {str(error).strip()}\n{advice}") from None


def _model_class(transformers: Any, config: Any) -> Any:
    named = [
        getattr(transformers, name, None) for name in config.architectures or () if name.endswith(_LANGUAGE_MODELS)
    ]
    tables = [transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if getattr(config, "is_encoder_decoder", False):
        tables = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING]
    for kind in (*named, *(table[type(config)] for table in tables if type(config) in table)):
        if kind and kind.main_input_name == "input_ids":
            return kind
    raise ShardTypeError(
        f"The command plans language models, and {config.model_type!r} is not one.\n"
        "Build the model and a batch in Python, and call sl.search(model, batch, cluster)."
    )


def building_code(source: str, model: nn.Module) -> str:
    return (
        f"config = transformers.AutoConfig.from_pretrained({literal(source)})\n"
        f'with torch.device("meta"):\n    model = transformers.{type(model).__name__}(config)'
    )
