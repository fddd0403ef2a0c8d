"""The functions of `torch.cuda` and of storages that the CPU build of PyTorch leaves out."""

import contextlib
import functools
import os

import torch

from tests.cuda.stand_in.build import load


def device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else load().gpu_count()


def exchange_device(index):
    """Makes a GPU the current one, and returns the one that was. -1 stands for none."""
    if index < 0:
        return -1
    if index >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    before = load().get_device()
    load().set_device(index)
    return before


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))


class Event(torch.Event):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")


@contextlib.contextmanager
def graph(*args, **kwargs):
    """As `torch.cuda.graph`, it turns on the rules of capture. It runs the kernels, and records nothing to replay."""
    load().set_capturing(True)
    try:
        yield
    finally:
        load().set_capturing(False)


def _nothing(*args, **kwargs):
    pass


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (storage.nbytes(),))


def _on_gpu_storages(name, replacement):
    original = getattr(torch.UntypedStorage, name)

    def method(storage, *args, **kwargs):
        if storage.device.type != "cuda":
            return original(storage, *args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return replacement(storage, *args, **kwargs)

    setattr(torch.UntypedStorage, name, method)


def install():
    cuda = torch.cuda
    cuda._initialized = True
    cuda.is_available = cuda.is_bf16_supported = lambda *args, **kwargs: True
    cuda.synchronize = cuda.empty_cache = cuda.set_stream = _nothing
    cuda.get_device_name = lambda device=None: "stand-in"
    cuda.get_device_capability = lambda device=None: (9, 0)

    cuda.device_count = cuda.random.device_count = device_count
    torch._C._cuda_setDevice = exchange_device
    # Dynamo has a handler for each of these, so they must be two objects.
    cuda._exchange_device, cuda._maybe_exchange_device = exchange_device, lambda index: exchange_device(index)
    torch._C._cuda_getDevice = lambda: load().get_device()

    cuda.Stream, cuda.Event = Stream, Event
    cuda.current_stream = cuda.default_stream = Stream
    cuda.stream = lambda stream: contextlib.nullcontext()

    cuda.graph, cuda.CUDAGraph = graph, object
    cuda.is_current_stream_capturing = lambda: bool(load().is_capturing())

    cuda.default_generators = tuple(torch.ops.stand_in.default_generator(i) for i in range(load().gpu_count()))

    # Inductor would generate Triton kernels, so `torch.compile` stops after AOTAutograd.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")

    def resize(storage, size):
        torch.ops.stand_in.resize_storage(_bytes_of(storage), size)
        return storage

    _on_gpu_storages("resize_", resize)
    _on_gpu_storages("clone", lambda storage: _bytes_of(storage).clone().untyped_storage())

    def copy(storage, source, non_blocking=False):
        if storage.device == source.device:
            return copy_on_one_device(storage, source, non_blocking=non_blocking)
        _bytes_of(storage).copy_(_bytes_of(source))
        return storage

    copy_on_one_device, torch.UntypedStorage.copy_ = torch.UntypedStorage.copy_, copy
    # Loading moves each storage to the GPU that it was saved from.
    torch.serialization.register_package(
        0,
        lambda storage: None,
        lambda storage, at: _bytes_of(storage).to(at).untyped_storage() if at.startswith("cuda") else None,
    )
