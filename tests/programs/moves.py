"""Steps that move a value on the mesh: reshards, ways into and out of `V`, and the named collectives."""

from shardlang.language.chunks import Split, local_size
from tests.programs.writer import Unfit


def reshard(w):
    x = w.pick()
    w.assign(f'sl.reshard({x}, "{w.some_type(x.shape, x.varying)}")', x.varying)


def ready_to_vary(w, x):
    """An axis, the text of `x` in a layout that can be read as `V` there, and the shadow of the pieces."""
    axis = w.choice(axis for axis in w.may_vary if axis not in x.varying)
    others = "".join(f", {name}: {p}" for name, p in w.full_type([None] * x.ndim, {axis, *x.varying}))
    if not x.ndim or w.chance(4):
        return axis, f'sl.reshard({x}, "<{axis}: {w.choice("IR")}{others}>")', None
    d = w.dim(x)
    blocks = 2 if x.shape[d] and x.shape[d] % 2 == 0 and w.chance(4) else 1
    text = f'sl.reshard({x}, "<{axis}: S({d}, blocks={blocks}){others}>")'
    return axis, text, f"chunk({x}, {d}, {[axis]}, {(1,) * blocks})"


def into_pieces(w):
    x = w.pick()
    axis, text, shadow = ready_to_vary(w, x)
    w.assign(f'sl.reinterpret({text}, "<{axis}: V>")', x.varying | {axis}, shadow or f"fresh({x})")


def _groups(w, x, axes):
    """For each group along `axes`, the shapes of its pieces."""
    shapes = {tuple(place.values()): tuple(shadow.shape) for place, shadow in zip(w.places, x.shadows)}
    return [[shapes[tuple(member.values())] for member in w.grid.members(place, axes)] for place in w.places]


def _pieces(w, x=None):
    """A value, and some of its `V` axes along which its pieces have one shape."""
    x = x or w.pick(lambda x: x.varying)
    axes = tuple(w.rng.sample(sorted(x.varying), w.number(1, len(x.varying))))
    if any(len(set(group)) > 1 for group in _groups(w, x, axes)):
        x = w.assign(f"{x}.sum({[d for d, n in enumerate(x.shape) if n is None]}, keepdim=True)", x.varying)
    return x, axes, w.grid.size(*axes)


def all_reduce(w, x=None):
    (x, axes, _), op = _pieces(w, x), w.choice(["sum", "mean", "max", "min"])
    operand = f"tied({x})" if op in ("max", "min") else x
    return w.assign(f'sl.all_reduce({operand}, {axes}, "{op}")', x.varying - set(axes), f"fresh({x})")


def as_terms(w):
    x, axes, _ = _pieces(w)
    pending = ", ".join(f"{axis}: P" for axis in axes)
    w.assign(f'sl.reinterpret({x}, "<{pending}>")', x.varying - set(axes), f"fresh({x})")


def as_chunks(w):
    x = w.pick(lambda x: x.varying and x.ndim)
    axis, d = w.choice(sorted(x.varying)), x.shape.index(None) if None in x.shape else w.dim(x)
    groups, splits = _groups(w, x, [axis]), [Split(axis, w.grid.size(axis))]
    size = sum(shape[d] for shape in groups[0])
    for group in groups:
        first = group[0]
        if group != [(*first[:d], local_size(size, splits, {axis: i}), *first[d + 1 :]) for i in range(len(group))]:
            raise Unfit
    w.assign(f'sl.reinterpret({x}, "<{axis}: S({d})>", size={size})', x.varying - {axis}, f"fresh({x}, {d}, {size})")


def all_gather(w, x=None):
    x, axes, ways = _pieces(w, x)
    d = w.dim(x)
    return w.assign(
        f"sl.all_gather({x}, {axes}, {d})", x.varying - set(axes), f"fresh({x}, {d}, {x}.shape[{d}] * {ways})"
    )


def reduce_scatter(w, x=None):
    x, axes, _ = _pieces(w, x)
    d = w.dim(x)
    return w.assign(f"sl.reduce_scatter({x}, {axes}, {d})", x.varying, f"chunk({x}, {d}, {axes})")


def all_to_all(w, x=None):
    x, axes, ways = _pieces(w, x)
    d, e = w.dim(x), w.dim(x)
    if d == e and (x.shape[d] is None or x.shape[d] % ways):
        raise Unfit
    shadow = f"chunk(fresh({x}, {e}, {x}.shape[{e}] * {ways}), {d}, {axes})"
    return w.assign(f"sl.all_to_all({x}, {axes}, {d}, {e})", x.varying, shadow)


def ppermute(w, x=None):
    x, axes, ways = _pieces(w, x)
    pairs = [pair for pair in enumerate(w.rng.sample(range(ways), ways)) if not w.chance(4)]
    return w.assign(f"sl.ppermute({x}, {axes}, {pairs})", x.varying, f"fresh({x})")


def side_by_side(w):
    """One kind of collective on two arguments, which may then share a call."""
    collective = w.choice([all_reduce, all_gather, reduce_scatter, all_to_all, ppermute])
    a, b = (collective(w, w.argument((w.size(), w.size()), w.may_vary)) for _ in "ab")
    a, b, varying = w.together(a, b)
    w.assign(f"{a}.sin() * {b}.sin().sum()", varying)


def axis_index(w):
    x, axes, _ = _pieces(w)
    w.assign(f"{x} * (sl.axis_index({axes}) - 1)", x.varying)


def absent_axis(w):
    x = w.pick(lambda x: x.ndim)
    call = w.choice(['all_reduce({}, "absent")', 'all_gather({}, "absent")', 'ppermute({}, "absent", [(0, 0)])'])
    w.assign("sl." + call.format(x), x.varying, f"fresh({x})")
