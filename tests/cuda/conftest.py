"""Each test here runs on CUDA where there is a GPU, and always on the CPU, which keeps the tests themselves right."""

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankError, Ranks

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
HOST_MEMORY = pytest.mark.skipif(
    torch.cuda.is_available() and torch.version.cuda is not None, reason="reads a tensor's memory from the host"
)
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


@pytest.fixture(scope="package", params=["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def device(request):
    return request.param


def meet(device):
    dist.all_reduce(total := torch.ones(1, device=device))
    return total.item()


@pytest.fixture(scope="package")
def pair(device):
    """Two ranks, which share a GPU where there is only one."""
    with Ranks(2, BACKENDS[device]) as pool:
        try:
            assert pool.run(meet, device) == [2, 2]
        except (RankError, TimeoutError) as error:
            if device == "cuda" and torch.cuda.device_count() == 1:
                pytest.skip(f"this NCCL does not run two ranks on one GPU: {error}")
            raise
        yield pool
