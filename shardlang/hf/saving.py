"""`save_pretrained`: the model's own method runs on the first rank, on lazy tensors that it writes slab by slab."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import sys
import types
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch

from shardlang.checkpoint import safetensors_writing
from shardlang.checkpoint.lazy_tensors import Contents, LazyTensor
from shardlang.checkpoint.state_dicts import listed
from shardlang.errors import public, refuse
from shardlang.hf.model_folder import new_save
from shardlang.hf.patching import replaced
from shardlang.modules.parallel import settings_of, unfilled

_WRITERS = ("transformers.modeling_utils", "peft.peft_model")
_UNSUPPORTED = {
    "push_to_hub": "Save to a folder, and upload that with huggingface_hub.upload_folder.",
    "distributed_checkpoint": "Use sl.save_checkpoint.",
    "path_initial_model_for_weight_conversion": "Save the adapter as it is, and convert it in one process.",
}


@public
def save_pretrained(model: Any, folder: str | os.PathLike[str], **kwargs: Any) -> None:
    """Saves a parallel model as its own `save_pretrained` would on one device. A PEFT model saves its adapters.

    Every rank must call it. The first one writes, and fetches the others' shards a small slab at a time. The model
    that the folder held is replaced only once the new one is complete.

    Args:
        model: A parallel model of transformers, or a PEFT model around one.
        folder: It is made if need be. Other files in it, such as a tokenizer's, stay.
        kwargs: Those of the model's `save_pretrained`, such as `max_shard_size`, `variant` and `selected_adapters`.
    """
    mesh = settings_of(model).mesh
    if not hasattr(type(model), "save_pretrained"):
        raise refuse(f"{type(model).__name__} is not a model of transformers or PEFT.", "Use sl.save_checkpoint.")
    if mesh.backend.kind == "abstract":
        raise refuse("An abstract mesh holds no data to save.")
    if names := unfilled(model):
        advice = "Load or initialise it before you save the model."
        raise refuse(f"Nothing has been written into {listed(names)}, which came from the meta device.", advice)
    for name in (name for name in _UNSUPPORTED if kwargs.get(name)):
        raise refuse(f"shardlang.hf.save_pretrained takes no {name}.", _UNSUPPORTED[name])
    # The first rank is the main process, and the files are always safetensors.
    kwargs = {name: x for name, x in kwargs.items() if name not in ("is_main_process", "safe_serialization")}
    state = kwargs.pop("state_dict", None)
    state = model.state_dict(keep_vars=True) if state is None else state
    tensors = {name: x for name, x in state.items() if isinstance(x, torch.Tensor)}
    is_model = not isinstance(model, _peft_model()) and not getattr(model, "_hf_peft_config_loaded", False)

    def save(contents: Mapping[str, Contents]) -> None:
        extra = getattr(type(getattr(model, "config", None)), "extra_files", ())
        lazy = {name: LazyTensor(contents[name]) if name in contents else x for name, x in state.items()}
        with new_save(pathlib.Path(folder).expanduser(), is_model, kwargs.get("variant"), extra) as staged:
            _save_lazily(model, staged, lazy, kwargs)

    safetensors_writing.on_first_rank_with(tensors, mesh, save)


def _save_lazily(model: Any, folder: pathlib.Path, state: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
    from transformers import PreTrainedModel, modeling_utils

    def write(_: Any, tensors: Mapping[str, torch.Tensor], file: str, metadata: Any = None) -> None:
        safetensors_writing.write(pathlib.Path(file), tensors, metadata)

    with contextlib.ExitStack() as stack, torch.no_grad():
        for library in filter(None, map(sys.modules.get, _WRITERS)):
            stack.enter_context(replaced(library, "safe_save_file", write))
            # These two steps look at a tensor's storage, which a lazy one lacks.
            stack.enter_context(replaced(library, "id_tensor_storage", lambda _, tensor: id(tensor)))
        stack.enter_context(replaced(modeling_utils, "split_torch_state_dict_into_shards", _split_into_files))
        stack.enter_context(replaced(modeling_utils, "remove_tied_weights_from_state_dict", _without_tied_names))
        if isinstance(model, PreTrainedModel):
            # The mesh's first rank need not be the job's.
            stack.enter_context(mock.patch.object(model, "should_save_on_this_rank", lambda _: True, create=True))
        names = getattr(getattr(model, "config", None), "architectures", None)
        type(model).save_pretrained(model, str(folder), state_dict=state, **kwargs)
    if names is not None and model.config.architectures == names:
        # transformers has put an equal list in its place, for which the model would be traced again.
        model.config.architectures = names


def _split_into_files(split: Any, state: Mapping[str, torch.Tensor], **kwargs: Any) -> Any:
    return split({name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in state.items()}, **kwargs)


def _without_tied_names(_: Any, state: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Leaves out the names that loading will tie again. Weights that were tied by hand are saved under both."""
    held = model.state_dict(keep_vars=True)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    copies = {name for name, source in ties.items() if source in state and held.get(name) is held.get(source)}
    return {name: tensor for name, tensor in state.items() if name not in copies}


def adapt_save_pretrained(module: Any) -> None:
    """Wraps the `save_pretrained` of a model of transformers or PEFT. Any other module is left as it is."""
    if isinstance(module, (getattr(sys.modules.get(_WRITERS[0]), "PreTrainedModel", ()), _peft_model())):
        kind: Any = type(module)
        vars(module)["save_pretrained"] = types.MethodType(_own_method(kind.save_pretrained), module)


def _peft_model() -> Any:
    return getattr(sys.modules.get(_WRITERS[1]), "PeftModel", ())


@functools.cache
def _own_method(original: Any) -> Any:
    @public
    @functools.wraps(original)
    def method(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if settings_of(model).mesh.backend.kind == "distributed" or args:
            # Scripts call this method on one rank alone, which would wait for the others for ever.
            advice = "Call shardlang.hf.save_pretrained(model, folder) on every rank."
            raise refuse("A parallel model's own save_pretrained cannot gather its weights.", advice)
        if kwargs.get("is_main_process", True):
            save_pretrained(model, save_directory, **kwargs)

    return method
