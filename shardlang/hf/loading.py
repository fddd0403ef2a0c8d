"""`from_pretrained`: transformers' own loader runs on lazy tensors, and each rank then reads its share of them."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import pathlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from shardlang import compat
from shardlang.api.shard_fn import shard_fn
from shardlang.checkpoint.lazy_tensors import Contents, LazyTensor, contents_of
from shardlang.checkpoint.safetensors_files import DTYPES, StoredTensor, read_box, stored_tensors
from shardlang.checkpoint.safetensors_loading import refuse_quantised
from shardlang.checkpoint.save_folder import on_every_rank, on_first_rank
from shardlang.checkpoint.state_dicts import listed
from shardlang.errors import Source, public, refuse
from shardlang.graph.tuning import Tuning
from shardlang.hf.model_folder import finish_save
from shardlang.hf.patching import replaced
from shardlang.hf.tp_plan import has_tp_plan, types_from_tp_plan
from shardlang.language.types import Type
from shardlang.modules.checkpoints import load_safetensors
from shardlang.modules.parallel import settings_of
from shardlang.modules.parallelize import parallelize
from shardlang.modules.weights import Attribute, attributes, named_tensors, tied
from shardlang.runtime.boxes import boxes
from shardlang.runtime.mesh import Mesh, required_mesh
from shardlang.runtime.sharded import Sharded

_PLACEMENT_ARGUMENTS = ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size")


@public
def from_pretrained(
    cls: Any,
    name_or_folder: str | os.PathLike[str] | None,
    mesh: Mesh | None = None,
    *,
    tp_axis: str = "tp",
    ep_axis: str = "ep",
    **kwargs: Any,
) -> Any:
    """`cls.from_pretrained(name_or_folder)` as a parallel model, of which each rank reads only its share.

    Every rank must call it.

    Args:
        cls: A model class of transformers, or an Auto class.
        name_or_folder: A model's name on the hub, or a folder.
        mesh: Defaults to the mesh in force.
        tp_axis: The axis that the model's own tensor-parallel plan splits over, unless `types` is given.
        ep_axis: Likewise for its expert plan, which gives each rank some of the experts.
        kwargs: Those of `sl.parallelize`, such as `types`, `inputs` and `fsdp`, and those of `cls.from_pretrained`,
            such as `dtype`, `revision` and `num_labels`.
    """
    mesh = required_mesh(mesh)
    ours = {*inspect.signature(parallelize).parameters, *inspect.signature(shard_fn).parameters}
    ours |= {"param_dtype", "remat", *attrs.fields_dict(Tuning)}
    options = {name: kwargs.pop(name) for name in list(kwargs) if name in ours}
    _check(cls, kwargs)
    if name_or_folder is not None:
        name_or_folder = os.path.expanduser(name_or_folder)
        on_first_rank(mesh, lambda: finish_save(pathlib.Path(name_or_folder, kwargs.get("subfolder") or "")))
    loader = _Loader()
    on_every_rank(mesh, lambda: loader.run(cls, name_or_folder, kwargs))
    model = loader.result[0] if isinstance(loader.result, tuple) else loader.result
    stored = loader.move_to_meta(model)
    if options.get("types") is None:
        options["types"] = _own_types(model, mesh, tp_axis, ep_axis)
    parallelize(model, mesh=mesh, **options)
    if mesh.backend.kind != "abstract":
        on_every_rank(mesh, lambda: _read(model, stored))
        with _first_ranks_generator(mesh), torch.device("cpu"):
            for loaded in loader.models:
                loaded.initialize_weights()
        if not all(isinstance(tensor, Sharded) for tensor in named_tensors(model).values()):
            # An initialiser has assigned a new tensor.
            parallelize(model, mesh=mesh, **options)
    return loader.result


def load_weights(model: Any, folder: str) -> None:
    """Fills a parallel module, in place, from a folder that `save_pretrained` wrote for it. Every rank must call it."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    if not get_model_conversion_mapping(model, add_legacy=False):
        load_safetensors(model, folder)
        return
    # Only transformers knows how the files rename and join the weights, so it loads a second model, without data.
    mesh, loader = settings_of(model).mesh, _Loader()
    options = {"config": copy.deepcopy(model.config), "dtype": model.dtype, "output_loading_info": True}
    on_every_rank(mesh, lambda: loader.run(type(model), folder, options))
    twin, info = loader.result
    if info["missing_keys"]:
        raise refuse(f"{folder!r} lacks {listed(sorted(info['missing_keys']))}.")
    on_every_rank(mesh, lambda: _read(model, loader.move_to_meta(twin)))


def _check(cls: Any, kwargs: Mapping[str, Any]) -> None:
    import transformers
    from transformers.models.auto.auto_factory import _BaseAutoModelClass

    if not isinstance(cls, type) or not issubclass(cls, transformers.PreTrainedModel | _BaseAutoModelClass):
        advice = 'It reads like shardlang.hf.from_pretrained(AutoModelForCausalLM, "name or folder", mesh).'
        what = cls.__name__ if isinstance(cls, type) else f"a {type(cls).__name__}"
        raise refuse(f"from_pretrained takes a model class of transformers first, but got {what}.", advice)
    if given := [name for name in _PLACEMENT_ARGUMENTS if kwargs.get(name) is not None]:
        advice = f"Leave {given[0]}= out. Pass mesh=, and types= or fsdp= to choose what is split."
        raise refuse(f"The mesh says where weights go, so from_pretrained takes no {given[0]}.", advice)


def _own_types(model: nn.Module, mesh: Mesh, axis: str, ep_axis: str) -> dict[str, str]:
    grid = mesh.backend.shape
    if not (found := grid.find(axis)) and not grid.find(ep_axis):
        return {}
    if has_tp_plan(model):
        types = {glob: Type(text) for glob, text in types_from_tp_plan(model, axis, ep_axis).items()}
        present = {glob: Type(e for e in wanted.entries if grid.find(e[0])) for glob, wanted in types.items()}
        return {glob: str(wanted) for glob, wanted in present.items() if wanted.entries}
    if found and grid.size(found) > 1:
        source = Source.here()
        message = f"{type(model).__name__} carries no tensor-parallel plan. To split it over {axis}, pass types=."
        warnings.warn_explicit(message, UserWarning, source.file, source.line)
    return {}


class _Loader:
    """One call of transformers' `from_pretrained` that neither reads nor initialises any weight."""

    def __init__(self) -> None:
        self.source = Source.here()
        self.result: Any = None
        self.models: list[Any] = []
        """The models whose initialisation was put off. A model may load others as its parts."""
        self._unwritten: dict[int, tuple[torch.Tensor, int]] = {}
        """By `id`, each tensor that was waiting to be initialised, with its version counter."""

    def run(self, cls: Any, name_or_folder: Any, kwargs: Mapping[str, Any]) -> None:
        from transformers import modeling_utils

        with (
            replaced(modeling_utils, "get_hf_quantizer", functools.partial(_refuse_quantizer, self.source)),
            replaced(modeling_utils.PreTrainedModel, "_load_pretrained_model", self._load_lazily),
            # Under another default device, transformers reserves memory there for the whole model.
            torch.device("cpu"),
            torch.inference_mode(False),
        ):
            self.result = cls.from_pretrained(name_or_folder, **kwargs)

    def _load_lazily(
        self, load: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any
    ) -> Any:
        from transformers.modeling_utils import load_state_dict

        stored: dict[str, StoredTensor] = {}
        plain = dict(state_dict or {})
        for file in checkpoint_files or () if state_dict is None else ():
            if file.endswith(".safetensors"):
                stored |= stored_tensors(pathlib.Path(file))
            else:
                plain |= load_state_dict(file, weights_only=load_config.weights_only)
        lazy = {key: LazyTensor(contents_of(x)) if torch.is_tensor(x) else x for key, x in plain.items()}
        lazy |= {key: LazyTensor(_contents(x, self.source)) for key, x in stored.items()}
        info, offloaded = load(model, lazy, None, load_config, **kwargs)
        if stored:
            _refuse_undeclared_quantisation(model, stored, sorted(info.missing_keys), self.source)
        if model not in self.models:
            self.models.append(model)
            model.initialize_weights = functools.partial(self._put_off_initialising, model)
        elif info.unexpected_keys:
            # A second load into one model is its adapter's. Of DoRA, transformers would load only a part.
            what = f"transformers would leave out this adapter's {listed(sorted(info.unexpected_keys))}."
            advice = "Load the base model, and pass it to peft.PeftModel.from_pretrained."
            raise refuse(what, advice, self.source)
        return info, offloaded

    def _put_off_initialising(self, model: nn.Module) -> None:
        del model.initialize_weights
        waiting = [x for x in named_tensors(model).values() if not isinstance(x, LazyTensor)]
        self._unwritten |= {id(x): (x, compat.version(x)) for x in waiting}

    def move_to_meta(self, model: nn.Module) -> dict[str, Contents]:
        """Puts meta tensors in place of lazy and unwritten ones, and returns the lazy ones' contents by name."""
        stored = {}
        for group in tied(attributes(model)):
            tensor = group[0].tensor
            if isinstance(tensor, LazyTensor):
                stored[group[0].name] = tensor.contents
                _move_to_meta(group)
            elif id(tensor) in self._unwritten and self._unwritten[id(tensor)][1] == compat.version(tensor):
                _move_to_meta(group)
        self._unwritten.clear()
        return stored


def _move_to_meta(group: Sequence[Attribute]) -> None:
    old = group[0].tensor
    new = torch.empty(old.shape, dtype=old.dtype, device="meta")
    new = new if group[0].is_buffer else nn.Parameter(new, old.requires_grad)
    for attribute in group:
        setattr(attribute.owner, attribute.key, new)


def _contents(stored: StoredTensor, source: Source) -> Contents:
    if stored.dtype not in DTYPES:
        raise refuse(f"{stored.key} in {str(stored.file)!r} is quantised to {stored.dtype}.", _DEQUANTISE, source)
    return Contents(torch.Size(stored.shape), DTYPES[stored.dtype], functools.partial(read_box, stored), (stored.key,))


_DEQUANTISE = "Load the unquantised model, or dequantise this one with transformers and save it in bfloat16."


def _refuse_quantizer(
    source: Source, choose: Any, config: Any, quantization_config: Any, *args: Any, **kwargs: Any
) -> Any:
    if quantization_config is not None or kwargs.get("gguf_file"):
        what = "quantization_config" if quantization_config is not None else "gguf_file"
        raise refuse(f"Quantised weights cannot be sharded, so from_pretrained takes no {what}.", _DEQUANTISE, source)
    if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))):
        raise refuse("This model is quantised: its config has a quantization_config.", _DEQUANTISE, source)
    return choose(config, quantization_config, *args, **kwargs)


def _refuse_undeclared_quantisation(
    model: nn.Module, stored: Mapping[str, StoredTensor], missing: list[str], source: Source
) -> None:
    weights = named_tensors(model)
    keys = {n: [k for k in x.contents.keys if k in stored] for n, x in weights.items() if isinstance(x, LazyTensor)}
    used = {key for each in keys.values() for key in each}
    found = {name: stored[each[0]] for name, each in keys.items() if each}
    folder = next(iter(stored.values())).file.parent
    refuse_quantised(folder, weights, found, missing, [key for key in stored if key not in used], source)


def _read(model: nn.Module, stored: Mapping[str, Contents]) -> None:
    tensors: dict[str, Any] = named_tensors(model)
    for name, contents in stored.items():
        source = contents_of(contents.whole()) if contents.reads_all else contents
        for box in boxes(tensors[name]):
            source.read(box)
        # The initialisers of transformers skip a tensor that has this mark.
        tensors[name]._is_hf_initialized = True


@contextlib.contextmanager
def _first_ranks_generator(mesh: Mesh) -> Iterator[None]:
    """An initialiser may draw a plain tensor and copy it in, which must be the same tensor on every rank."""
    own = torch.get_rng_state()
    torch.set_rng_state(first := mesh.backend.share([own])[0])
    try:
        yield
    finally:
        if not first.equal(own):
            torch.set_rng_state(own)
