"""Reads the tensor-parallel plan that a Hugging Face model carries."""

from __future__ import annotations

import fnmatch
import warnings

from torch import nn

from shardlang.errors import refuse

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
_WHOLE = {"replicate", "replicated_with_grad_allreduce"}


def types_from_tp_plan(module: nn.Module, axis: str = "tp") -> dict[str, str]:
    """The `types` for `sl.shard_module` that split a Hugging Face model's weights over `axis` as its plan says.

    The weights of a style that is not a split by rows or columns stay whole, with a warning.
    """
    plan = getattr(module, "tp_plan", None) or getattr(module, "_tp_plan", None)
    if not plan:
        advice = 'Write the types yourself, such as {"*.query.weight": "<tp: S(0)>"}.'
        raise refuse(f"{type(module).__name__} carries no tensor-parallel plan.", advice)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    types: dict[str, str] = {}
    for pattern, style in plan.items():
        if style in _WHOLE:
            continue
        if style not in _SPLITS:
            warnings.warn(f"The plan's style {style!r} has no type, so it splits nothing in {pattern}.", stacklevel=2)
            continue
        side, blocks = _SPLITS[style]
        for glob in (pattern, f"{pattern}.weight", f"{pattern}.bias"):
            name = next((name for name in parameters if fnmatch.fnmatchcase(name, glob)), None)
            if name is None:
                continue
            ndim = parameters[name].ndim
            if name.endswith("bias") or ndim == 1:
                # A bias follows the output features, which a split by rows leaves whole.
                dim = ndim - 1 if side == -2 else None
            else:
                dim = ndim + (-3 - side if _is_input_major(module.get_submodule(name.rpartition(".")[0])) else side)
            if dim is not None:
                types[glob] = f"<{axis}: S({dim}{f', blocks={blocks}' if blocks > 1 else ''})>"
    return types


def _is_input_major(layer: nn.Module) -> bool:
    """Whether the layer's weight is [inputs, outputs], where a linear layer's is [outputs, inputs]."""
    return isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"
