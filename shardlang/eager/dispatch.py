"""Chooses how each PyTorch function runs when it is given a `Sharded` outside a `shard_fn`.

A function may have a short way, such as running on the local tensors. Where it has none, or that declines the call, it
runs as a `shard_fn` of one op. If it cannot be traced because it reads values, it runs on gathered operands.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardlang import compat, trees
from shardlang.api.deferred import Deferred
from shardlang.eager import adam, autograd, comparison, data_access, foreach, hooks, local, pieces, random_fills, views
from shardlang.eager.gathered import gathered
from shardlang.eager.traced import traced
from shardlang.errors import ShardTypeError, refuse, shorten_traceback
from shardlang.runtime.sharded import Sharded
from shardlang.tracing.builder import active

Function = Callable[..., Any]
Handler = Callable[[Function, Sequence[Any], Mapping[str, Any]], Any]
"""Takes the function with its arguments, and may decline with `NotImplemented`."""

_Tensor: Any = torch.Tensor

_ELEMENTWISE = frozenset(
    """
    to type type_as float double half bfloat16 int long short char byte bool cfloat cdouble cpu cuda pin_memory clone
    contiguous zeros_like ones_like full_like copy fill zero where floor_divide masked_fill isclose isfinite
    multiply divide subtract true_divide negative absolute clip square fix not_equal greater greater_equal less
    less_equal __rsub__ __rdiv__ __rtruediv__ __rpow__ __floordiv__ __rfloordiv__ __rmod__ __and__ __or__ __xor__
    __rand__ __ror__ __rxor__ __invert__ __lshift__ __rshift__
    """.split()  # noqa: SIM905
)
"""Elementwise functions that PyTorch does not tag as such."""
_MISTAGGED = ("equal", "frexp")
"""Functions that PyTorch tags as elementwise, though they do not return one tensor of their operands' shape."""
_REDUCES_ONE_OPERAND = ("max", "min", "where")
_METADATA = frozenset(
    """
    dim ndimension element_size is_floating_point is_signed is_contiguous stride get_device is_inference
    dim_order has_names result_type _has_compatible_shallow_copy_type _is_zerotensor __dir__ __dlpack_device__
    """.split()  # noqa: SIM905
)
_SIZES = ("size", "numel", "nelement", "__len__", "is_same_size", "nbytes")
_VIEW_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")


def _metadata(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with compat.without_torch_function():
        return function(*args, **kwargs)


def _sizes(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    _ = (args[0] if args else kwargs["input"]).shape  # refuses ragged pieces
    return _metadata(function, args, kwargs)


def _of_first_shard(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(args[0].shards[0], *args[1:], **kwargs)


def _on_every_shard(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    results = [function(shard, *args[1:], **kwargs) for shard in args[0].shards]
    return args[0] if isinstance(results[0], torch.Tensor) else results[0]


def _replaced_by(replacement: Function) -> Handler:
    return lambda function, args, kwargs: replacement(*args, **kwargs)


def _number(bound: Any) -> Any:
    shared = isinstance(bound, torch.Tensor) and not (isinstance(bound, Sharded) and bound.spec.layout.axes("V"))
    return operator.index(bound) if shared else bound


def _with_numbers(index: Any) -> Any:
    """An index in which the bounds of slices, as in `x[:n]`, are no longer tensors."""
    if type(index) is tuple:
        return tuple(map(_with_numbers, index))
    return slice(*map(_number, (index.start, index.stop, index.step))) if type(index) is slice else index


def _indexing(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    args = (args[0], _with_numbers(args[1]), *args[2:])
    if not any(isinstance(leaf, Sharded) for leaf in trees.leaves(args)):
        with compat.without_torch_function():
            return function(*args)
    result = local.on_whole_values(function, args, kwargs) if len(args) == 2 else NotImplemented
    return _long_way(function, args, kwargs) if result is NotImplemented else result


def _refuse_collective(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    advice = "It is one value on all ranks already, so a sum or a mean of it needs no further collective. "
    advice += "Pass .full() for the whole value, or .local for this rank's part."
    raise refuse(f"torch.distributed.{function.__name__} cannot take a Sharded.", advice)


def _is_view(x: Sharded) -> bool:
    return x.view_of is not None


def _base(x: Sharded) -> torch.Tensor | None:
    while isinstance(x, Sharded) and x.view_of is not None and getattr(x.view_of.base, "view_of", None) is not None:
        x = x.view_of.base
    return None if x.view_of is None else x.view_of.base


def _each(handler: Handler, names: str) -> dict[str, Handler]:
    return dict.fromkeys(names.split(), handler)


_BY_NAME: dict[str, Handler] = {
    **dict.fromkeys(_METADATA, _metadata),
    **dict.fromkeys(_SIZES, _sizes),
    "is_complex": lambda function, args, kwargs: (args[0] if args else kwargs["input"]).spec.dtype.is_complex,
    **_each(_of_first_shard, "is_pinned is_shared is_conj is_neg retains_grad"),
    **_each(_on_every_shard, "record_stream share_memory_"),
    **_each(data_access.read_scalar, "item is_nonzero __bool__ __int__ __index__ __complex__ __float__"),
    **_each(data_access.read_all, "tolist numpy __array__"),
    **_each(data_access.memory, "data_ptr const_data_ptr untyped_storage storage storage_offset __dlpack__"),
    **_each(data_access.alias, "detach data"),
    **_each(local.convert, "to type_as"),
    **_each(views.reshape_in_place, "squeeze_ unsqueeze_ t_ transpose_ swapdims_ swapaxes_"),
    **_each(_indexing, "__getitem__ __setitem__"),
    "contiguous": local.contiguous,
    **_each(local.new_tensor, "new new_zeros new_ones new_full new_tensor"),
    # Uninitialised memory would make replicas differ.
    "empty_like": _replaced_by(torch.zeros_like),
    "new_empty": _replaced_by(_Tensor.new_zeros),
    **_each(random_fills.fill, "normal_ uniform_ bernoulli_ exponential_ random_ cauchy_ log_normal_ geometric_"),
    **_each(random_fills.random_like, "rand_like randn_like randint_like"),
    **_each(foreach.tensor_by_tensor, "_foreach_max _foreach_powsum _foreach_mm"),
    "_foreach_norm": foreach.norms,
    "_amp_foreach_non_finite_check_and_unscale_": foreach.check_and_unscale,
    "_is_view": _replaced_by(_is_view),
    "_base": _replaced_by(_base),
    "detach_": _replaced_by(data_access.detach_in_place),
    "retain_grad": _replaced_by(hooks.retain_grad),
    "register_hook": _replaced_by(hooks.register_hook),
    "register_post_accumulate_grad_hook": _replaced_by(hooks.register_post_accumulate_grad_hook),
}
_BY_FUNCTION: dict[Function, Handler] = {
    torch.autograd.backward: _replaced_by(autograd.backward),
    torch.autograd.grad: _replaced_by(autograd.grad),
    _Tensor.data.__set__: _replaced_by(data_access.set_data),
}


def _tags(name: str) -> set[torch.Tag]:
    """The tags that any overload of the aten op of this name has."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, compat.OpOverloadPacket):
        return set()
    return {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}


def _pure_name(name: str) -> str:
    """The name of an op's out-of-place form: "add" for "add_", and "__and__" for "__iand__"."""
    if name.startswith("__"):
        return "__" + name[3:] if name.startswith("__i") and hasattr(_Tensor, "__" + name[3:]) else name
    return name.removesuffix("_")


def _is_pytorchs(function: Function) -> bool:
    """Whether it is PyTorch's own function of that name, and not a user's or a custom op."""
    if isinstance(function, compat.OpOverload | compat.OpOverloadPacket):
        return False
    return not inspect.isfunction(function) or getattr(_Tensor, function.__name__, None) is function


def _is_elementwise(function: Function) -> bool:
    name = _pure_name(getattr(function, "__name__", ""))
    tags = _tags(name)
    tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags and name not in _MISTAGGED
    return _is_pytorchs(function) and (name in _ELEMENTWISE or tagged)


def _with_two_operands(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`torch.max` is elementwise on two tensors, and a reduction on one."""
    if len(args) > 1 and isinstance(args[1], torch.Tensor):
        return local.elementwise(function, args, kwargs)
    return local.on_whole_values(function, args, kwargs)


def _short_way(function: Function) -> Handler | None:
    name = getattr(function, "__name__", "")
    if function in _BY_FUNCTION:
        return _BY_FUNCTION[function]
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        return local.on_whole_values if name in _VIEW_PROPERTIES else _BY_NAME.get(name, _metadata)
    if getattr(function, "__module__", None) == torch.distributed.all_reduce.__module__:
        return _refuse_collective
    if not _is_pytorchs(function):
        # Libraries replace these with wrappers of their own, so they are known by name.
        initialises = inspect.isfunction(function) and name in ("uniform_", "normal_", "constant_", "kaiming_uniform_")
        return random_fills.initialiser if initialises else None
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.startswith("_foreach_"):
        return foreach.foreach
    if name.startswith("_fused_") and name.endswith("_"):
        return foreach.fused_optimizer
    writes = _pure_name(name) != name
    if name in _REDUCES_ONE_OPERAND:
        return _with_two_operands
    if _is_elementwise(function):
        return local.elementwise_in_place if writes else local.elementwise
    # A Python function may do anything, and the normalisations update their running statistics without saying so.
    unknown = inspect.isfunction(function) or "_norm" in name.replace("vector_norm", "")
    # One driver of `lstsq` rounds differently from run to run, so replicas would differ. Its rule refuses that one.
    random = torch.Tag.nondeterministic_seeded in _tags(name) or name == "linalg_lstsq"
    return None if writes or unknown or random else local.on_whole_values


def _long_way(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if kwargs.get("requires_grad"):
        return dispatch(function, args, {**kwargs, "requires_grad": False}).requires_grad_()
    if not any(isinstance(leaf, Sharded) for leaf in trees.leaves((args, kwargs))):
        raise refuse(f"{function.__name__} is given a Sharded inside an object.", "Pass it in a list, tuple or dict.")
    try:
        return traced(function, args, kwargs, keeps_pending=_keeps_pending(function))
    except ShardTypeError as error:
        if not error.needs_data:
            raise
        # Its traceback would make a reference cycle through this frame, which holds the operands.
        refusal = error.with_traceback(None)
    return gathered(function, args, kwargs, refusal)


_keeps_pending = functools.lru_cache(maxsize=4096)(_is_elementwise)
_short_ways: dict[Function, Handler | None] = {}


@functools.lru_cache(maxsize=4096)
def _computes_from_operands(function: Function) -> bool:
    """Whether it is an op on one set of operands that reads their values, or an alias such as `detach`."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in (*_VIEW_PROPERTIES, "data")  # type: ignore[attr-defined]
    special = function in _BY_FUNCTION or name == "__set__" or name in _METADATA or name in _SIZES
    return not (special or name.startswith(("_foreach_", "_fused_", "_amp_", "new")) or name.endswith("_like"))


def _on_pieces(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], marked: Sharded) -> Any:
    name = getattr(function, "__name__", "")
    in_place = args and (_pure_name(name) != name or name == "__setitem__")
    target = args[0] if in_place else kwargs.get("out")

    def op(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if any(isinstance(x, Sharded) for x in trees.leaves((args, kwargs))):
            return _torch_function(Sharded, function, (), args, kwargs)
        return function(*args, **kwargs)

    return pieces.run_on_pieces(op, args, kwargs, marked, target)


def _torch_function(cls: Any, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    if len(types) > 1 and Deferred in types:
        return NotImplemented
    may_be_marked = pieces.OwnBatch.in_use and active.trace is None and _computes_from_operands(function)
    if may_be_marked and (marked := pieces.marked_operand(args, kwargs or {})) is not None:
        return _on_pieces(function, args, kwargs or {}, marked)
    try:
        handler = _short_ways[function]
    except KeyError:
        handler = _short_ways[function] = _short_way(function)
    try:
        if handler is not None and (result := handler(function, args, kwargs or {})) is not NotImplemented:
            return result
        return _long_way(function, args, kwargs or {})
    except ShardTypeError as error:
        shorten_traceback(error)
        raise error


def dispatch(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls a function, which need not be PyTorch's, as one op."""
    if active.trace is not None:
        return function(*args, **kwargs)
    return _torch_function(Sharded, function, (), args, kwargs)


def _torch_dispatch(cls: Any, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    """Serves the calls that C++ makes, as when autograd adds two gradients. It records their history on the wrapper."""
    if active.trace is not None:
        advice = "Pass it to that function as an argument."
        raise refuse("A custom op or an autograd.Function reads a Sharded from outside the shard_fn.", advice)
    with compat.as_if_called_from_python():
        if op is torch.ops.aten.detach.default:
            returned = data_access.alias(_Tensor.detach, args, {})
        else:
            returned = _long_way(op, args, kwargs or {})
    for leaf in trees.leaves(returned):
        if isinstance(leaf, Sharded):
            leaf.expect_history()
    return returned


_Sharded: Any = Sharded
_Sharded.dispatch = staticmethod(dispatch)
_Sharded.__torch_function__ = classmethod(_torch_function)
_Sharded.__torch_dispatch__ = classmethod(_torch_dispatch)
_Sharded.__eq__, _Sharded.__ne__ = comparison.equal, comparison.not_equal
# `set_` has no `__torch_function__`.
_Sharded.set_ = data_access.set_source
compat.never_compile(*vars(Sharded).values())
register_optimizer_step_pre_hook(adam.step_on_local_tensors)
compat.allow_foreach(Sharded)
compat.before_setting_data(data_access.check_plain_data)
