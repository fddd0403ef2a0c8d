"""The elementwise methods that an optimiser calls for each parameter, written out for one real rank.

`__torch_function__` costs more than such an op on a small shard. These methods skip it in the usual case: under
`no_grad`, with numbers and values of one spec. Any other call goes the usual way, to the same result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardlang import compat
from shardlang.runtime.sharded import Sharded, wrap

_WRITING = ("add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "copy_", "zero_")
_PURE = ("add", "mul", "sqrt", "__add__", "__mul__", "__truediv__")


def _method(name: str, writes: bool) -> Callable[..., Any]:
    function, grad_is_on, modes = getattr(torch.Tensor, name), torch.is_grad_enabled, compat.function_modes

    @functools.wraps(function)
    def method(self: Sharded, *args: Any, **kwargs: Any) -> Any:
        spec = self.spec
        unusual = self.view_of or self.own_strides or not spec.is_one_shard
        if unusual or grad_is_on() or modes() or not compat.forward_ad_is_on():
            return function(self, *args, **kwargs)
        local = [self.shards[0]]
        for arg in args:
            if type(arg) is float or type(arg) is int:
                local.append(arg)
            elif type(arg) is Sharded and arg.spec is spec and not arg.own_strides:
                local.append(arg.shards[0])
            else:
                return function(self, *args, **kwargs)
        for arg in kwargs.values():
            if type(arg) is not float and type(arg) is not int:
                return function(self, *args, **kwargs)
        result = function(*local, **kwargs)
        if not writes:
            return wrap(self.mesh, spec if result.dtype is spec.dtype else spec.with_dtype_of(result), (result,))
        self.write_count[0] += 1
        compat.count_write((self,))
        return self

    return method


def optimizer_methods() -> dict[str, Callable[..., Any]]:
    return {name: _method(name, name in _WRITING) for name in (*_WRITING, *_PURE)}
