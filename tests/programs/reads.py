"""Steps that read values: branches, numbers, and shapes that depend on data. Each call may get other answers."""

from tests.programs import ops
from tests.programs.writer import Unfit

READS = """
    {x} * classes({x}.sum(), 3).item() ; {x} + sum(classes({x}.sum(-1), 3).flatten().tolist()[:2])
    {x}[{x} > 0.137].sin().sum() ; {x} + {x}.masked_select({x} < 0.137).sum() ; {x} * len({x}[{x} > 0.137])
    {x}[classes({x}.movedim(0, -1).sum([*range({x}.ndim - 1)]), 2) == 1].tanh().sum(0)
    ({x} > 0.137).nonzero().sum(0).double() ; classes({x}, 4).flatten().bincount(minlength=4).double()
    {x} * classes({x}, 7).unique().sum() ; {x}.flatten().repeat_interleave(classes({x}, 3).flatten()).cos().sum()
"""


def read(w):
    x = w.pick(lambda x: x.ndim)
    w.assign(ops.template(w, READS).format(x=x), x.varying)


def branch(w):
    """The branches on a whole value are unlike. Ranks that read a `V` value may part, so theirs send the same."""
    x, asked = w.pick(), w.pick()
    y = ops.broadcasting(w, x)
    if asked.varying - x.varying or y.varying - x.varying:
        raise Unfit
    y = w.together(x, y)[1]
    first, second = f"({x} * {y}).sin()", f"({x} * {y}).cos() * 2" if asked.varying else f"{x}.flip([]).cos() + 1"
    w.assign(f"{first} if classes({asked}.sum(), 2) else {second}", x.varying, f"{first} + {second}")
