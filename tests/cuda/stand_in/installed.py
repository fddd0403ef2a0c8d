"""Importing this module installs the stand-in, in this process and in the pools of ranks that it starts."""

import warnings

from tests.cuda.stand_in import build, kernels, nccl, torch_cuda
from tests.ranks import PRELOADED

build.load()
torch_cuda.install()
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    kernels.install()
    nccl.install()
PRELOADED.append(__name__)
