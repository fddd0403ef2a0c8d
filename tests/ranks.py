"""A pool of persistent ranks on loopback, and a record of the collectives that a rank calls."""

import contextlib
import datetime
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
from typing import NamedTuple

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
GROUP_TIMEOUT = datetime.timedelta(seconds=120)
# After one rank fails, the others get this long to report: the first error to arrive may only be an effect.
GRACE_SECONDS = 0.5
# These take seconds to import, so the fork server pays once for every rank and every restart.
PRELOADED = ["torch", "torch._dynamo", "torch.distributed.tensor", "pytest"]


class RankError(AssertionError):
    """A rank raised or died. The message holds the traceback of each rank that did."""


class Ranks:
    """`size` processes in one process group. They start on first use, and again after a failure."""

    backend = "gloo"
    prepare = None
    """A module-level function that each process calls before its first job."""

    def __init__(self, size, backend=None, grace=GRACE_SECONDS, prepare=None):
        """Without a `backend`, the pool has the class's backend and `prepare`, which tests/cuda/suite.py changes."""
        if backend or prepare:
            self.backend, self.prepare = backend or "gloo", prepare
        self.size = size
        self.grace = grace
        self._workers = []
        self._pipes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def run(self, fn, *args, timeout=120, **kwargs):
        """Call the module-level function `fn` on every rank, and return the results in rank order."""
        # Plain pickle copies tensors. A pipe's own pickler would let the ranks share their memory.
        job = pickle.dumps((fn, args, kwargs))
        if not self._workers:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(job)
            return self._collect(fn.__name__, timeout)
        except BaseException:
            self.close()
            raise

    def close(self):
        """End the processes. The next `run` starts new ones."""
        if not self._workers:
            return
        for worker in self._workers:
            worker.kill()
        for worker, pipe in zip(self._workers, self._pipes):
            worker.join()
            pipe.close()
        self._workers, self._pipes = [], []
        self._folder.cleanup()

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        store = os.path.join(self._folder.name, "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            job = (rank, self.size, self.backend, store, theirs, self.prepare)
            worker = context.Process(target=_serve, args=job, daemon=True)
            worker.start()
            theirs.close()
            self._workers.append(worker)
            self._pipes.append(ours)

    def _collect(self, name, timeout):
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results, failures = {}, {}
        deadline = time.monotonic() + timeout
        while waiting and (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self._workers[rank].join(5)
                    succeeded, value = False, f"The process died with code {self._workers[rank].exitcode}."
                (results if succeeded else failures)[rank] = value
                if not succeeded:
                    deadline = min(deadline, time.monotonic() + self.grace)
        if failures:
            raise RankError("\n".join(f"{name} failed on rank {r}:\n{text}" for r, text in failures.items()))
        if waiting:
            raise TimeoutError(f"{name} did not end within {timeout} s on ranks {sorted(waiting.values())}.")
        return [results[rank] for rank in range(self.size)]


def _take_a_gpu(rank, size):
    gpus = torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(rank % gpus)
    if size > gpus:
        # NCCL refuses two ranks of one host on one GPU. As hosts of their own, they talk through sockets.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    torch.cuda.set_device(rank % gpus)


class _ToTheCpu(pickle.Pickler):
    """Pickles a GPU's tensors as the CPU's, so that a test can compare the results of different ranks."""

    def reducer_override(self, value):
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda:
            return value.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(value):
    _ToTheCpu(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _serve(rank, size, backend, store, pipe, prepare):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        GLOO_SOCKET_IFNAME=LOOPBACK,
        NCCL_SOCKET_IFNAME=LOOPBACK,
    )
    torch.set_num_threads(1)
    if "nccl" in backend:
        _take_a_gpu(rank, size)
    dist.init_process_group(
        backend, store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=GROUP_TIMEOUT
    )
    if prepare:
        prepare()
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            fn, args, kwargs = pickle.loads(job)
            reply = _pickled((True, fn(*args, **kwargs)))
        except BaseException:  # pytest's own failures are not `Exception`s
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Call(NamedTuple):
    """One collective: its kind, the global ranks of its group, and how many elements this rank put in."""

    kind: str
    ranks: tuple
    numel: int


# For each c10d operator: its kind, and which argument holds this rank's input.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 1),
    "send": ("ppermute", 0),
    "recv_": ("ppermute", 0),
}


def _numel(tensors):
    return tensors.numel() if isinstance(tensors, torch.Tensor) else sum(map(_numel, tensors))


@contextlib.contextmanager
def counting():
    """Yield a list that gains a `Call` for each collective of this process, in backward too.

    It listens in PyTorch's dispatcher, so it sees a call however that was spelled, and it puts no dispatch
    mode in the tracer's way. A send next to a receive in one group counts as one "ppermute".
    """
    calls = []
    unpaired = None

    def listener(name, kind, position):
        operator = getattr(torch.ops.c10d, name).default
        group_position = [argument.name for argument in operator._schema.arguments].index("process_group")

        def listen(keys, *args, **kwargs):
            nonlocal unpaired
            members = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(args[group_position])))
            if kind == "ppermute" and unpaired == ("recv_" if name == "send" else "send", members):
                unpaired = None
            else:
                unpaired = (name, members)
                calls.append(Call(kind, members, _numel(args[position])))
            return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

        return listen

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name, (kind, position) in _OPERATORS.items():
            library.impl(name, listener(name, kind, position), "BackendSelect", with_keyset=True)
        yield calls
