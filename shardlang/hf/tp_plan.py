"""Reads the tensor-parallel plan that a Hugging Face model carries."""

from __future__ import annotations

import fnmatch
import re
import warnings

from torch import nn

from shardlang.errors import refuse
from shardlang.hf.adapters import adapter_types, base_names, is_input_major
from shardlang.hf.experts import hidden_split
from shardlang.language.types import Type

# A style also says where its author's runtime gathers activations. The tracer works that out, so only the weights
# are read: which dimension is split, counted from the end, and in how many blocks.
_SPLITS = {
    "colwise": (-2, 1),
    "colwise_gather_output": (-2, 1),
    "colwise_rep": (-2, 1),
    "packed_colwise": (-2, 2),
    "rowwise": (-1, 1),
    "rowwise_split_input": (-1, 1),
    "rowwise_rep": (-1, 1),
    "packed_rowwise": (-1, 2),
    "embedding_rowwise": (-1, 1),
    "embedding_colwise": (-2, 1),
}
_WHOLE = {"replicate", "replicated_with_grad_allreduce", "moe_tp_experts"}


def types_from_tp_plan(module: nn.Module, axis: str = "tp", ep_axis: str | None = "ep") -> dict[str, str]:
    """The `types` for `sl.parallelize` that split a Hugging Face model's weights over `axis` as its plan says.

    The weights of a style that is not a split by rows or columns stay whole, with a warning. In a PEFT model, the
    weights of LoRA and DoRA are split as the layers that they adapt are.

    The experts of a mixture are divided among the ranks of `ep_axis`, as the model's expert plan says, and the hidden
    units of each are split over `axis`. With `ep_axis=None`, every rank has a part of each expert.
    """
    # A wrapper hands on requests for attributes, but the plan's names are those of the model inside it.
    carriers = ((path, sub) for path, sub in module.named_modules() if _has_plan(sub))
    path, model = next(carriers, ("", module))
    if not _has_plan(model):
        advice = 'Write the types yourself, such as {"*.query.weight": "<tp: S(0)>"}.'
        raise refuse(f"{type(module).__name__} carries no tensor-parallel plan.", advice)
    parameters, originals = dict(model.named_parameters(remove_duplicate=False)), base_names(model)
    types: dict[str, str] = {}
    by_name: dict[str, Type] = {}
    for pattern, style in _plan_of(model, "tp_plan").items():
        if style in _WHOLE:
            continue
        if style not in _SPLITS:
            warnings.warn(f"The plan's style {style!r} has no type, so it splits nothing in {pattern}.", stacklevel=2)
            continue
        side, blocks = _SPLITS[style]
        for glob in (pattern, f"{pattern}.weight", f"{pattern}.bias"):
            for name in (name for name, original in originals.items() if fnmatch.fnmatchcase(original, glob)):
                dim = _dimension(name, parameters[name].ndim, model.get_submodule(name.rpartition(".")[0]), side)
                if dim is not None:
                    text = f"<{axis}: S({dim}{f', blocks={blocks}' if blocks > 1 else ''})>"
                    types[glob if originals[name] == name else _any_layer(name)], by_name[name] = text, Type(text)
    types |= {_any_layer(name): str(wanted) for name, wanted in adapter_types(model, by_name).items() if wanted}
    for name, text in _expert_types(model, originals, axis, ep_axis).items():
        types.pop(_any_layer(name), None)
        types[_any_layer(name)] = text
    if not types:
        warnings.warn(f"The plan of {type(model).__name__} splits none of its weights.", stacklevel=2)
    return {f"{path}.{glob}".lstrip("."): text for glob, text in types.items()}


def has_tp_plan(module: nn.Module) -> bool:
    return any(map(_has_plan, module.modules()))


def _has_plan(module: nn.Module) -> bool:
    return bool(_plan_of(module, "tp_plan") or _plan_of(module, "ep_plan"))


def _plan_of(module: nn.Module, kind: str) -> dict[str, str]:
    own = (name for name in (kind, f"_{kind}") if name in vars(module) or hasattr(type(module), name))
    return next(filter(None, (getattr(module, name) for name in own)), {})


def _expert_types(model: nn.Module, originals: dict[str, str], axis: str, ep_axis: str | None) -> dict[str, str]:
    """The type of each weight that the expert plan calls a stack of experts."""
    stacks = [pattern for pattern, style in _plan_of(model, "ep_plan").items() if style == "grouped_gemm"]
    types = {}
    for name, original in originals.items():
        if any(fnmatch.fnmatchcase(original, pattern) for pattern in stacks):
            owner, _, key = name.rpartition(".")
            inner = hidden_split(model.get_submodule(owner), key) if axis != ep_axis else None
            if entries := [f"{ep_axis}: S(0)"] * bool(ep_axis) + [f"{axis}: {inner}"] * bool(inner):
                types[name] = f"<{', '.join(entries)}>"
    return types


def _dimension(name: str, ndim: int, layer: nn.Module, side: int) -> int | None:
    if name.endswith("bias") or ndim == 1:
        # A bias follows the output features, which a split by rows leaves whole.
        return ndim - 1 if side == -2 else None
    return ndim + (-3 - side if is_input_major(layer) else side)


def _any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
