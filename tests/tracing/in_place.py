"""An autograd function that writes into its argument, with a backward that is not that of its ops."""

from torch.autograd import Function


class Doubled(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5
