"""The one setting that torchtitan's modules need changed before they are traced."""

from __future__ import annotations

from torch import nn


def leave_gradients_to_autograd(module: nn.Module) -> None:
    """Turns `inplace_wgrad_accum` off, as torchtitan does wherever it traces a model. The gradients stay the same.

    With it, a layer's backward adds into its weight's `.grad` by itself, before any sum over ranks.
    """
    for submodule in module.modules():
        is_torchtitans = any(kind.__module__.startswith("torchtitan.") for kind in type(submodule).__mro__)
        if is_torchtitans and "inplace_wgrad_accum" in vars(submodule):
            vars(submodule)["inplace_wgrad_accum"] = False
