"""`associative_scan` in its default mode, which PyTorch allows only on a GPU."""

import pytest
import torch
from torch._higher_order_ops import associative_scan

import shardlang as sl


def test_a_pointwise_associative_scan_has_the_values_and_gradients_of_a_loop(device):
    if torch.device(device).type == "cpu":
        pytest.skip("PyTorch refuses this mode on the CPU")

    def combine(first, second):
        return first[0] * second[0], first[1] + second[1]

    whole = torch.rand(3, 5, dtype=torch.float64, device=device, requires_grad=True)
    x = sl.shard(whole, "<dp: S(0)>", sl.Mesh.simulated({"dp": 2}, device=device))
    result = sl.shard_fn(lambda x: torch.mul(*associative_scan(combine, (x, x.sin()), 1)))(x)
    expected = whole.cumprod(1) * whole.sin().cumsum(1)
    result.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close((result.full(), x.grad.full()), (expected, whole.grad))
