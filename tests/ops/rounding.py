"""Decides whether a `bfloat16` result is as accurate as one device's.

No fixed tolerance can: a sum that cancels may differ from one device's by any factor, and both be rounded well.
"""

import attrs
import torch

from tests.ops.samples import identical

EPS = torch.finfo(torch.bfloat16).eps
"""One unit in the last place, at most, relative to the value. Rounding moves a value by half of that."""
TRIALS = 4


def widener(seed):
    """A function that casts `bfloat16` tensors to `float64`. With a seed, it moves each element by one rounding."""
    generator = torch.Generator().manual_seed(seed)

    def widen(tensor):
        if tensor.dtype != torch.bfloat16:
            return tensor
        signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
        return tensor.double() * (1 + bool(seed) * signs.double() * EPS / 2)

    return widen


@attrs.frozen
class Bounds:
    """What rounding explains, for one result or gradient."""

    one_device: torch.Tensor
    exact: torch.Tensor
    """The result in `float64`, from the same `bfloat16` inputs."""
    moved: list
    """Results in `float64` from inputs that were each moved by one rounding."""

    def _largest(self, errors):
        finite = self.exact.isfinite() & self.one_device.isfinite()
        return float(errors[finite].nan_to_num(torch.inf).max()) if finite.any() else 0.0

    def excess(self, got):
        """How far the error exceeds twice one device's largest error, plus one unit in the last place."""
        got, one_device = got.detach().double(), self.one_device.detach().double()
        assert identical(got.isfinite(), one_device.isfinite()), (
            "it is not finite where one device's is, or the reverse"
        )
        error = self._largest((got - self.exact).abs() - EPS * self.exact.abs())
        return error - 2 * self._largest((one_device - self.exact).abs())

    def of_rounded_terms(self, ranks):
        """The error that adding `bfloat16` terms may bring, which is that of rounding each input once for each rank."""
        return ranks * max(self._largest((moved - self.exact).abs()) for moved in self.moved)
