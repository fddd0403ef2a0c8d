"""Compiles device.cpp, once for each version of it and of PyTorch."""

import ctypes
import functools
import hashlib
import os
import pathlib
import subprocess

import torch

SOURCE = pathlib.Path(__file__).with_name("device.cpp")
CACHE = pathlib.Path(__file__).parents[3] / "build" / "cuda_stand_in"


def library():
    """The path of the compiled library."""
    if torch.backends.cuda.is_built():
        raise SystemExit(f"The stand-in needs the CPU build of PyTorch, but this is {torch.__version__}.")
    root = pathlib.Path(torch.__file__).parent
    path = CACHE / f"{hashlib.sha256(SOURCE.read_bytes() + f'{root}{torch.__version__}'.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O0", "-shared", "-fPIC", "-isystem", root / "include"]
        subprocess.run([*compiler, SOURCE, "-L", root / "lib", "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.replace(path)
    return path


@functools.cache
def load():
    """Registers the device with PyTorch, and returns the library's C functions."""
    return ctypes.CDLL(library())
