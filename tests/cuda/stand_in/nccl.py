"""An "nccl" backend that moves the data with Gloo, and raises wherever a program breaks one of NCCL's rules."""

import functools

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
COLLECTIVES = """
    allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ alltoall_ alltoall_base_
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_
    reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_
""".split()  # noqa: SIM905
"""The ops of c10d that write into their first argument."""

_library = torch.library.Library("c10d", "IMPL")
_alive = set()
"""C++ may hold the only other reference to one of these objects, and that would not keep its Python half alive."""


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """What `init_process_group` and `new_group` build for the "nccl" backend."""

    class Options:
        split_from = None

    def __init__(self, store, rank, size, options):
        if options.split_from:
            options.split_from.perform_nocolor_split()
        super().__init__(store, rank, size, options._timeout)
        self.options.global_ranks_in_group = options.global_ranks_in_group
        _alive.add(self)

    def perform_nocolor_split(self, device=None):
        """Splitting a communicator is a collective of all its ranks, even those that join no new group."""
        self.barrier().wait()


@functools.cache
def _on_the_cpu(group):
    """A process group with the Gloo backend that `group` has for CUDA, but for tensors on the CPU."""
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._register_backend(torch.device("cpu"), twin.BackendType.GLOO, group._get_backend(torch.device("cuda")))
    return twin


def _tensors(args):
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor):
    return torch.ops.stand_in.host_alias(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _unobserved(function):
    """Hides a function's own ops from autograd and from the modes of the program under test."""

    @functools.wraps(function)
    def hidden(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            return function(*args, **kwargs)

    return hidden


class InFlight(dist.Work):
    """An asynchronous collective. Until `wait`, its outputs hold NaNs (or -1), and its inputs must not change."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.outputs, self.results = outputs, [(out, out.clone()) for out in map(_bytes, outputs)]
        for output, _ in self.results:
            output.fill_(0xFF)
        self.inputs = [(sent, sent.clone()) for sent in map(_bytes, inputs)]
        _alive.add(self)

    @_unobserved
    def wait(self, timeout=None):
        if not all(torch.equal(sent, before) for sent, before in self.inputs):
            raise RuntimeError("NCCL stand-in: a buffer was written to while a collective was using it")
        for output, result in self.results:
            output.copy_(result)
        self.inputs = self.results = []
        _alive.discard(self)
        return True

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self.outputs)
        return future


def _check(name, tensors):
    for tensor in tensors:
        if not tensor.is_cuda or tensor.device != tensors[0].device:
            raise RuntimeError(
                f"NCCL stand-in: the tensors of {name} must be on one GPU, but one is on {tensor.device}"
            )
        if not tensor.is_contiguous():
            raise ValueError(f"NCCL stand-in: the tensors of {name} must be contiguous")
        is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
        if tensor.dtype not in DTYPES and not (is_float8 and "reduce" not in name):
            raise TypeError(f"NCCL stand-in: {name} does not support {tensor.dtype}")


def _kernel(name):
    """The CUDA kernel of one of c10d's ops."""
    op = getattr(torch.ops.c10d, name).default
    parameters = op._schema.arguments

    def for_gloo(tensor):
        alias = torch.ops.stand_in.host_alias(tensor)
        return alias.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else alias

    @_unobserved
    def run(*args):
        _check(name, _tensors(args))
        given = {p.name: p.default_value for p in parameters} | {p.name: arg for p, arg in zip(parameters, args)}
        given["process_group"] = _on_the_cpu(dist.ProcessGroup.unbox(given["process_group"])).boxed()
        on_host = tree_map_only(torch.Tensor, for_gloo, list(given.values()))
        returned = op.redispatch(torch._C.DispatchKeySet(torch.DispatchKey.CPU), *on_host)
        work = returned[-1] if isinstance(returned, tuple) else returned
        if name in COLLECTIVES:
            dist.Work.unbox(work).wait()
            if given.get("async_op", True):
                work = InFlight(_tensors(args[0]), _tensors(args)).boxed()
        return (args[0], work) if isinstance(returned, tuple) else work

    return run


def _without_work_if_synchronous(method):
    """NCCL runs a synchronous collective on the current stream, and returns None for its work."""

    def call(group, *args, **kwargs):
        work = method(group, *args, **kwargs)
        on_gpu = any(tensor.is_cuda for tensor in _tensors(args))
        return None if on_gpu and not getattr(kwargs.get("opts", args[-1]), "asyncOp", True) else work

    return call


def install():
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    for name in [*COLLECTIVES, "send", "recv_", "barrier"]:
        _library.impl(name, _kernel(name), "CUDA")
    for name in ("allreduce", "broadcast", "allgather", "all_gather_single", "reduce_scatter_single", "alltoall_base"):
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _without_work_if_synchronous(getattr(dist.ProcessGroup, name)))
