"""Each test here runs on CUDA where there is a GPU, and always on the CPU, which keeps the tests themselves right."""

import pytest
import torch

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def device(request):
    return request.param
