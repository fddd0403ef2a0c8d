"""Every private PyTorch name that shardlang uses, and what differs between PyTorch releases."""

from __future__ import annotations

import contextlib
import datetime
import functools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as temporarily_clear_interpreter_stack
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.autograd.function import _SingleLevelFunction
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint._state_dict_stager import StateDictStager as StateDictStager
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.optim import _muon
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C
_Key = _C.DispatchKey

# Ops and tensors

BINDING_MODULES = (_C._VariableFunctions, _C._nn, _C.TensorBase, _C._linalg, _C._special, _C._fft)
PYTREE_NODES: dict[Any, Any] = _pytree.SUPPORTED_NODES
TO_COPY = torch.ops.aten._to_copy.default
CHECK_LINALG_ERRORS = torch.ops.aten._linalg_check_errors.default
is_view = torch.Tensor._is_view
make_wrapper = torch.Tensor._make_wrapper_subclass


def schema(op: OpOverload) -> Any:
    return op._schema


def op_name(op: OpOverload) -> str:
    return op._opname


def overload_of(op: Any) -> Any:
    """The op behind a function under `torch.library.custom_op`; anything else as it is."""
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines the op in terms of other ops."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd)


def decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def python_decomposition(op: OpOverload) -> Any:
    """The function of other ops that PyTorch's compilers use for an op with a kernel of its own, or None."""
    return torch._decomp.decomposition_table.get(op)


symbolic_meta_kernels = enable_python_dispatcher
"""A context in which ops on meta tensors use PyTorch's Python kernels, which take symbolic shapes."""


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), getattr(_Key, f"Autocast{device_type.upper()}"))


def version(tensor: torch.Tensor) -> int:
    """Counts the in-place writes to a tensor."""
    return tensor._version


def with_version_of(owner: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A plain alias of `data`, outside autograd, that shares its count of in-place writes with `owner`."""
    with _C._DisableTorchDispatch():
        alias = owner.detach()
    alias.data = data
    return alias


forbid_data_access = _C._set_throw_on_mutable_data_ptr
"""Makes `data_ptr` raise, in C++ too, for a tensor that has no memory. It would return a null pointer."""


def is_data_access_error(error: Exception) -> bool:
    return "Cannot access data pointer" in str(error) or "its data is not allocated" in str(error)


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return _C._is_alias_of(a, b)


# Attention kernels

cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
"""Returns the result and its log-sum-exp, both of which its backward takes."""
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
VARLEN_ATTENTION = "torch_attn::_varlen_attn"
"""The op behind `varlen_attn`. It exists only once that module, which loads the compiler, has been imported."""


def varlen_attention(**arguments: Any) -> Any:
    return torch.ops.torch_attn._varlen_attn.default(**arguments)


def flash_attention_lower_right(*qkv: torch.Tensor, dropout_p: float, scale: float | None) -> torch.Tensor:
    """Causal attention in which the last query sees all keys, which is what `is_causal` means to this kernel."""
    return torch.ops.aten._scaled_dot_product_flash_attention(*qkv, dropout_p, True, scale=scale)[0]


def efficient_attention_lower_right(*qkv: torch.Tensor, dropout_p: float, scale: float | None) -> torch.Tensor:
    """The same with the memory-efficient kernel, for which it is the mask of type 2."""
    rows, unused, saves = [t.transpose(1, 2) for t in qkv], [None] * 5, any(t.requires_grad for t in qkv)
    out = torch.ops.aten._efficient_attention_forward(*rows, *unused, dropout_p, 2, saves, scale=scale)[0]
    return out.transpose(1, 2)


# Wrapper subclasses

count_write = _C._increment_version
"""Takes a sequence of tensors, and has autograd treat each as written in place."""
_aten = torch.library.Library("aten", "IMPL")
forward_ad_is_on = _C._is_fwd_grad_enabled


def in_function_forward() -> bool:
    """Whether this runs inside the `forward` of an `autograd.Function`, which switches forward-mode autograd off."""
    return not forward_ad_is_on() and not torch.is_inference_mode_enabled()


def wrapper_grad_fn(tensor: torch.Tensor) -> Any:
    """The `grad_fn` that C++ autograd sees, whatever a subclass's property says."""
    with without_torch_function():
        return _C.TensorBase.grad_fn.__get__(tensor)


def take_metadata(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Gives a wrapper the shape, strides, dtype and device of another, which is not used again."""
    with without_torch_function():
        if tensor.is_meta == other.is_meta:
            _C.TensorBase.data.__set__(tensor, other)
        else:
            _C._swap_tensor_impl(tensor, other)


def before_setting_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Calls `check(x, y)` before `x.data = y`, where either is a subclass. PyTorch asks only the class of `x`."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        check(tensor, data)
        with without_torch_function():
            return decompose(op, tensor, data)

    _aten.impl(op, kernel, "PythonTLSSnapshot")


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def allow_foreach(kind: Any) -> None:
    """Lets optimisers and gradient clipping choose their `_foreach_` kernels for a tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as of_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as of_clipping

    of_optimizers.append(kind)
    of_clipping.append(kind)


# Muon

newton_schulz = _muon._zeropower_via_newtonschulz
"""Takes a matrix, which it may overwrite, and Muon's `ns_coefficients`, `ns_steps` and `eps`."""
muon_lr = _muon._adjust_lr


def muon_operands(optimizer: torch.optim.Muon, group: dict[str, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each parameter of a group that has a gradient, with that and its momentum, which the first step makes."""
    lists: tuple[Any, Any, Any] = [], [], []
    optimizer._init_group(group, *lists)
    return zip(*lists)


# What a module keeps in its `__dict__`

PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
CALL = "_call_impl"
"""The method that `module(...)` runs, which calls the hooks and `forward`."""
REPLICATE = "_replicate_for_data_parallel"
"""The method with which `nn.DataParallel` copies a module."""
CONVERT = "_apply"
"""The method behind a module's `to`, `float`, `cuda` and their kin."""
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


# Global settings

function_mode_count = _C._len_torch_function_stack
_FLAG_GETTERS = (torch.get_num_threads, torch.is_anomaly_enabled)
_FP32_SETTINGS = [("generic", "all"), *((b, op) for b in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn"))]


def default_device() -> torch.device | None:
    """The device of `torch.set_default_device` or `with torch.device(...)`, if one is in force."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), None)


def flag_readers(builtin: Any) -> list[Any]:
    """Calls without arguments that give the settings which one of PyTorch's native functions reads, if any."""
    if builtin is _C._get_fp32_precision_getter:
        return [functools.partial(builtin, *setting) for setting in _FP32_SETTINGS]
    is_getter = builtin.__name__.startswith("_get_") and vars(_C).get(builtin.__name__) is builtin
    return [builtin] if is_getter or builtin in _FLAG_GETTERS else []


# Modes and dispatch

no_torch_function = _C._disabled_torch_function_impl
without_torch_function = _C.DisableTorchFunction
with_torch_function = _C._EnableTorchFunction
without_autocast = _C._DisableAutocast
any_autocast = _C._is_any_autocast_enabled
functorch_is_active = _C._are_functorch_transforms_active
_AUTOGRAD = (
    _C.DispatchKeySet(_Key.AutogradFunctionality)
    | _C.DispatchKeySet(_Key.AutogradOther)
    | _C.DispatchKeySet(_Key.AutogradNestedTensor)
    | _C.DispatchKeySet(_Key.ADInplaceOrView)
)
_DEFAULT_KEYS = _C.DispatchKeySet(_Key.BackendSelect) | _C.DispatchKeySet(_Key.ADInplaceOrView)
_AUTOCAST_KEYS = _C.DispatchKeySet(_Key.AutocastCPU) | _C.DispatchKeySet(_Key.AutocastCUDA)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def below_autograd() -> Any:
    """A context in which ops reach a dispatch mode whole, before autograd decomposes them."""
    return _C._ExcludeDispatchKeyGuard(_AUTOGRAD)


def skipping_autograd() -> Any:
    """A context in which ops go straight to their kernels, unless a mode or forward-mode autograd would miss that."""
    watched = torch.autograd.forward_ad._current_level >= 0 or _C._len_torch_dispatch_stack()
    return contextlib.nullcontext() if watched else _C._AutoDispatchBelowADInplaceOrView()


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """Ordinary eager PyTorch with gradients on, whatever modes, guards and transforms are in force outside."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        _C._ForceDispatchKeyGuard(_DEFAULT_KEYS, _AUTOCAST_KEYS),
        without_torch_function(),
        temporarily_clear_interpreter_stack(),
        torch.enable_grad(),
    ):
        yield


@contextlib.contextmanager
def as_if_called_from_python() -> Iterator[None]:
    """Inside `__torch_dispatch__`: eager PyTorch without gradients, in which `__torch_function__` works again."""
    with _C._ForceDispatchKeyGuard(_DEFAULT_KEYS, _AUTOCAST_KEYS), _C._EnableTorchFunction(), torch.no_grad():
        yield


def in_plain_eager() -> bool:
    """Whether autograd sees ops, as it does not within `below_autograd`."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(_Key.AutogradFunctionality)


# vmap and higher-order ops

is_batched = _C._functorch.is_batchedtensor
tree_flatten, tree_map = _pytree.tree_flatten, _pytree.tree_map


def only_vmap_is_active() -> bool:
    """Whether each `torch.func` transform in force is a `vmap`."""
    stack = _C._functorch.get_interpreter_stack() or ()
    return all(transform.key() == _C._functorch.TransformType.Vmap for transform in stack)


def unbatched(x: torch.Tensor) -> tuple[torch.Tensor, list[tuple[int, int]]]:
    """The batch behind an example of `vmap`, and from the innermost `vmap` on, its level and the dimension it hides."""
    levels = []
    while is_batched(x):
        levels.append((_C._functorch.maybe_get_level(x), _C._functorch.maybe_get_bdim(x)))
        x = _C._functorch.get_unwrapped(x)
    return x, levels


def batched(x: torch.Tensor, levels: list[tuple[int, int]]) -> torch.Tensor:
    """The inverse of `unbatched`."""
    for level, dim in reversed(levels):
        x = _C._functorch._add_batch_dim(x, dim, level)
    return x


def structure_of_init(combine: Any) -> Any:
    """The pytree structure of the first carry, given the function that `scan` hands to its op."""
    return combine.keywords["spec_init"]


def associative_scan_in_ops(combine: Any, xs: Any, additional_inputs: Any) -> Any:
    """What the op of `associative_scan` computes, in rounds of slices whose number is logarithmic in the length."""
    from torch._higher_order_ops.associative_scan import generic_associative_scan

    leaves = generic_associative_scan(combine, xs, additional_inputs=additional_inputs)
    return _pytree.tree_unflatten(leaves, combine.keywords["spec"])


# Custom autograd functions and checkpoints

FunctionBase: Any = _SingleLevelFunction
FunctionMeta: Any = type(FunctionBase)
CONTEXT_CLASS = "_backward_cls"
# In the newest releases `Function.apply` is native, and so never comes to `FunctionBase.apply`.
NATIVE_APPLY = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
# Newer releases keep that name, but call another.
CHECKPOINT_GENERATOR += "_impl" * hasattr(torch.utils.checkpoint, f"{CHECKPOINT_GENERATOR}_impl")


def policy_of(context: Any) -> Any:
    """The policy behind the first result of `create_selective_checkpoint_contexts`. None for any other context."""
    return context.policy_fn if isinstance(context, torch.utils.checkpoint._CachingTorchDispatchMode) else None


def policy_context(result: Any) -> Any:
    """A policy's first argument in forward. Older releases do not give it the op's result."""
    context: Any = torch.utils.checkpoint.SelectiveCheckpointContext(is_recompute=False)
    context.op_output = result
    return context


def is_kernel(op: Any) -> bool:
    """Whether a selective checkpoint's list of ops may hold it."""
    return isinstance(op, OpOverload | torch._ops.HigherOrderOperator)


def functional_collective(kind: str) -> OpOverload:
    """The op by which a policy that was written for DTensor knows a kind of collective."""
    names = {
        "all_reduce": "all_reduce",
        "all_gather": "all_gather_into_tensor",
        "reduce_scatter": "reduce_scatter_tensor",
    }
    return getattr(torch.ops._c10d_functional, names.get(kind, "all_to_all_single")).default


def attention_kernels(name: str, device: torch.device) -> list[Any]:
    """The fused ops that may run an attention function."""
    if name == "flex_attention":
        return [torch.ops.higher_order.flex_attention]
    if name == "_varlen_attn":
        return [torch.ops.torch_attn._varlen_attn.default]
    kinds = ["flash", "efficient", "cudnn"] if device.type == "cuda" else []
    names = [f"{kind}_attention" for kind in kinds] or ["flash_attention_for_cpu"]
    return [getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default for kernel in names]


def apply_directly(function: type[torch.autograd.Function]) -> Any:
    """An autograd function's `apply`, without the Python wrapper that serves `torch.func`."""
    return super(FunctionBase, function).apply


def saved_tensors_are_hooked() -> bool:
    """Whether saved-tensor hooks are in force, as they are within a checkpoint."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def saved_tensors_hooks_in_force() -> Any:
    """The innermost pair of pack and unpack hooks, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


# The profiler and anomaly detection

is_profiling = _C._autograd._profiler_enabled
ENTER_RANGE, EXIT_RANGE = torch.ops.profiler._record_function_enter_new, torch.ops.profiler._record_function_exit
FORWARD_STACK = "traceback_"
"""Where in an autograd node's `metadata` anomaly detection keeps the formatted stack of the call that made the node."""


# The backward pass

graph_task_id = _C._current_graph_task_id
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
backward_will_run = _C._will_engine_execute_node
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback


backward_accumulates = torch.autograd._is_checkpoint_valid
"""Whether the running backward adds to every leaf's `.grad`, unlike `torch.autograd.grad` or one with `inputs=`."""


def in_backward() -> bool:
    return graph_task_id() != -1


class SharedWithBackward:
    """A thread-local value that is also seen by the backward passes which the thread starts.

    Autograd runs the backward of GPU ops on threads of its own, and copies only PyTorch's thread-local state to them.
    Releases that cannot safely hold a Python object there run backward on the calling thread while a value is set.
    """

    HOLDS_OBJECTS = hasattr(_C, "_remove_obj_from_tls")

    def __init__(self, key: str) -> None:
        self._key, self._local = key, threading.local()

    def get(self) -> Any:
        if not self.HOLDS_OBJECTS:
            return getattr(self._local, "value", None)
        return _C._get_obj_in_tls(self._key) if _C._is_key_in_tls(self._key) else None

    def set(self, value: Any) -> None:
        if not self.HOLDS_OBJECTS:
            if self.get() is None:
                self._local.multithreading = torch.autograd.is_multithreading_enabled()
            torch.autograd.set_multithreading_enabled(value is None and self._local.multithreading)
            self._local.value = value
        elif value is None:
            _C._remove_obj_from_tls(self._key)
        else:
            _C._stash_obj_in_tls(self._key, value)
            if not hasattr(self._local, "remover"):
                self._local.remover = _RemoveAtThreadExit(self._key)


class _RemoveAtThreadExit:
    """An object left in PyTorch's thread-local state is freed after its thread has left Python, which may deadlock."""

    def __init__(self, key: str) -> None:
        self.key, self.remove, self.thread = key, _C._remove_obj_from_tls, threading.get_ident()

    def __del__(self, current_thread: Any = threading.get_ident) -> None:
        if current_thread() == self.thread:
            self.remove(self.key)


def autograd_clock() -> int:
    """The number that this thread's next autograd node gets."""
    return _C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """What `autograd_clock` showed when the node was made."""
    return node._sequence_nr()


def set_node_number(node: Any, number: int) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number first."""
    node._set_sequence_nr(number)


def running_node() -> tuple[str, int]:
    """The name and the number of the autograd node whose backward is running."""
    node = _C._current_autograd_node()
    return ("", -1) if node is None else (node.name(), node._sequence_nr())


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def reference_counts(tensor: Any) -> list[int]:
    """How many references Python and C++ have to a tensor and to its base, and how many tensors use its storage."""
    held = [tensor] if tensor._base is None else [tensor, tensor._base]
    counts = [count for t in held for count in (sys.getrefcount(t), t._use_count())]
    return [*counts, _C._storage_Use_Count(tensor.untyped_storage()._cdata)]


# Collectives, DeviceMesh and DTensor

# The `*_single` names are missing in 2.11, and the `*_tensor` names warn from 2.13.
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
StridedShard: Any = _StridedShard
concatenate_meshes = DeviceMesh._concatenate


default_store = c10d._get_default_store


def timeout_of(group: Any) -> datetime.timedelta:
    """How long the collectives of a process group wait. A backend that does not say gets PyTorch's default."""
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return max((option._timeout for option in options if option), default=c10d.default_pg_timeout)


def new_group(ranks: list[int], name: str, backend: str, timeout: datetime.timedelta, description: str) -> Any:
    """A process group that only its own `ranks` take part in making, whatever other groups each of them has made.

    `dist.new_group` names a group by how many this process has made, so members with different pasts never meet. And
    after `init_process_group(device_id=...)` it splits the world's communicator, which every process must join.
    """
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        place, helper = ranks.index(dist.get_rank()), cast(Any, c10d._new_process_group_helper)
        group, _ = helper(
            len(ranks),
            place,
            ranks,
            dist.Backend(backend),
            default_store(),
            name,
            timeout=timeout,
            group_desc=description,
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def pipeline_order(schedule: str, ranks: int, stages: int, microbatches: int) -> list[list[tuple[str, int]]]:
    """Each rank's actions under a class of `torch.distributed.pipelining`, as the action's letter and its stage."""
    from torch.distributed.pipelining import schedules

    kind = getattr(schedules, schedule)
    facts = {"num_stages": stages, "group_size": ranks, "group_rank": 0, "submod": torch.nn.Identity()}
    own = [types.SimpleNamespace(stage_index=index, **facts) for index in range(0, stages, ranks)]
    # Only the order is wanted, and adding the sends to it takes time that grows with the square of its length.
    ordering = type(schedule, (kind,), {"_prepare_schedule_with_comms": lambda *args, **kwargs: None})
    order = ordering(own[0] if issubclass(kind, schedules.PipelineScheduleSingle) else own, microbatches).pipeline_order
    return [[(a.computation_type.value, a.stage_index) for a in order[rank] if a] for rank in range(ranks)]


class InspectingReader(FileSystemReader):
    """A reader of distributed checkpoints that shows each stored piece to `inspect` before PyTorch reads it."""

    def inspect(self, file: Any, file_name: str, offset: int, length: int) -> None:
        """Gets the open file, and where in it the piece is. Compressed pieces are left out."""

    def _slice_file(self, file: Any, sinfo: Any) -> Any:
        if not sinfo.transform_descriptors:
            self.inspect(file, sinfo.relative_path, sinfo.offset, sinfo.length)
        return super()._slice_file(file, sinfo)


def root_mesh(device_mesh: DeviceMesh) -> DeviceMesh:
    return device_mesh._get_root_mesh()


def sibling_ranks(device_mesh: DeviceMesh) -> list[list[int]]:
    """The global ranks, row-major, of a sub-mesh and of each one that other processes get from the same slicing."""
    return device_mesh._layout.remap_to_tensor(device_mesh._rank_map).reshape(-1, device_mesh.size()).tolist()


def dtensor_key(dt: DTensor) -> tuple[Any, ...]:
    """A DTensor's mesh, placements, order of splits (or None), shape, dtype and device, and what equality hides."""
    spec: Any = dt._spec
    local, mesh, placements = dt._local_tensor, spec.mesh, spec.placements
    hidden = mesh._root_mesh, *map(type, placements)
    return mesh, placements, spec.shard_order, spec.tensor_meta.shape, local.dtype, local.device, hidden


def local_of(dt: DTensor) -> torch.Tensor:
    """A DTensor's local tensor, outside autograd, once any collective that makes it is done."""
    local = dt._local_tensor
    return local.wait() if type(local) is AsyncCollectiveTensor else local


def dtensor_maker(device_mesh: DeviceMesh, placements: Any, like: torch.Tensor) -> Any:
    """A function from a local tensor to a DTensor with the shape, strides and dtype of `like`, outside autograd."""
    spec = DTensorSpec(device_mesh, placements, TensorMeta(like.shape, like.stride(), like.dtype))
    return lambda local: DTensor(local, spec, requires_grad=False)


# The compiler

dict_version = _C._dynamo.guards.dict_version
"""A number that changes with each write to a dict. Dynamo's own guards rely on it."""

COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._dynamo.mutation_guard")


def stance_class() -> Any:
    """The class of the compiler's process-wide stance, or None while no function can be under `torch.compile`."""
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "DynamoStance", None)


def called_through_compile() -> bool:
    """Whether a function under `torch.compile` is running on this thread, if only as the plain function."""
    callers = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return ("torch._dynamo.eval_frame", "compile_wrapper") in callers


def compiler_errors() -> tuple[type[Exception], ...]:
    """What a compiled function raises, before it runs anything, if it cannot be compiled."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


assume = torch._check
"""Tells the compiler that a condition on its symbolic integers holds."""


def forget_compiled(function: Any) -> None:
    """Drops what Dynamo has compiled for a function. The garbage collector cannot see into that cache."""
    _C._dynamo.eval_frame.reset_code(function.__code__)


def saved_tensor_slots(node: Any) -> Any:
    """A custom function's saved tensors, each as an object whose `register_hooks` takes a pack and an unpack hook."""
    return node._raw_saved_tensors


def is_plain_indexing(function: Any) -> bool:
    """Whether it is the `autograd.Function` by which masks under `torch.vmap` compute `x[indices]`."""
    module = sys.modules.get("torch._dynamo._trace_wrapped_higher_order_op")
    return module is not None and function is module.ModIndex


def compiler_is_loaded() -> bool:
    """Whether any function can be under `torch.compile` yet."""
    return "torch._dynamo" in sys.modules


def never_compile(*members: Any) -> None:
    """Has `torch.compile` run these functions, methods and properties, and all that they call, as they are.

    Unlike `hide_from_compiler` it adds no wrapper, so a call costs nothing more.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in members:
        parts = (member.fget, member.fset) if isinstance(member, property) else (getattr(member, "__func__", member),)
        for function in parts:
            if function is not None and hasattr(function, "__code__"):
                frames.set_code_exec_strategy(function.__code__, skip)
                vars(function)["_torchdynamo_disable"] = True


hide_from_compiler = torch._disable_dynamo
"""`torch.compiler.disable`, which imports the compiler only when the function is first called."""


def keep_every_call(op: OpOverload) -> None:
    """Tells the compiler never to drop, merge or repeat the calls of an op, or move them to the other phase."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(op, effects._EffectType.ORDERED)


@contextlib.contextmanager
def tracing_saved_tensors_hooks() -> Iterator[None]:
    """Has the compiler trace the hooks that are entered within this. Otherwise it skips them."""
    before = _C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        # The caller's own hooks are for the tensors of a real run.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(before)
