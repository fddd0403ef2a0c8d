"""Steps that add one pure PyTorch op to a program."""

import math

from tests.programs.writer import Unfit

UNARY = """
    -{x} ; {x} * 0.5 ; {x} / 3 ; {x} + 1 ; 2 - {x} ; {x}.sin() ; {x}.tanh() ; F.gelu({x}) ; F.relu({x} - 0.137)
    {x}.clone() ; {x}.contiguous() ; {x}.detach() ; {x}.sum() ; {x}.mean() ; {x}.mT ; {x}.tril() ; {x}.flatten()
    {x}.squeeze() ; torch.ones_like({x}) ; {x}.new_zeros({x}.shape) + {x} ; {x}.masked_fill({x} > 0.137, 2)
    Clipped.apply({x}) ; classes({x}, 5).double() ; {x}.diagonal() ; {x}[None].expand(2, *{x}.shape) ; untied({x})
    F.pad({x}, (1, 2), value=0.5) ; tied({x}).max() ; torch.complex({x}, {x}.cos()).conj().exp().imag.tanh()
    tied({x}).detach().to(torch.int16).sum().double() ; ({x} > 0.137).any().double()
"""
ALONG = """
    {x}.sum({d}) ; {x}.sum({d}, keepdim=True) ; {x}.mean({d}) ; {x}.mean({d}, keepdim=True) ; {x}.var({d})
    {x}.softmax({d}) ; {x}.log_softmax({d}) ; {x}.logsumexp({d}) ; {x}.cumsum({d}) ; {x}.cos().prod({d})
    tied({x}).amax({d}) ; tied({x}).amin({d}, keepdim=True) ; tied({x}).max({d}).values ; {x}.flip({d})
    tied({x}).argmin({d}).double() ; tied({x}).sort(dim={d}, stable=True).values ; untied({x}).topk(2, {d}).values
    torch.linalg.vector_norm({x} + 0.137, dim={d}) ; {x}.roll({k}, {d}) ; {x}.repeat_interleave(2, {d})
    {x}.index_select({d}, torch.tensor([{k}, 0, {k}])) ; torch.cat([{x}, {x}.sin()], {d})
    {x}.gather({d}, classes({x}, {x}.shape[{d}])) ; {x}.scatter_add({d}, classes({x}, {x}.shape[{d}]), {x}.cos())
    torch.vmap(lambda row: row.sin() * row.sum(), {d}, {e})({x})
"""
VIEWS = """
    {x}.transpose({d}, {e}) ; {x}.movedim({d}, {e}) ; {x}.unsqueeze({d}) ; {x}.squeeze({d}) ; {x}.select({d}, {k})
    {x}.narrow({d}, {k}, 2) ; {x}.flatten({d}, {e}) ; {x}.flatten({d}) ; {x}[{k}:] ; {x}[..., ::2] ; {x}[..., :-1]
    {x}.unflatten({d}, (2, -1)) ; {x}.unflatten({d}, (-1, 3)) ; {x}.view(-1) ; {x}.chunk(2, {d})[-1]
"""
BINARY = """
    {x} + {y} ; {y} + {x} ; {x} - {y} ; {x} * {y} ; {y} * {x} ; torch.add({x}, {y}, alpha=2) ; {x} / (1 + {y} * {y})
    torch.maximum({x}, {y} + 0.137) ; torch.where({x} > 0.137, {x}, {y}) ; torch.lerp({x}, {y}, 0.25)
    torch.addcmul({x}, {x}, {y}) ; ({x} * {y}).sum()
"""
ALIKE = """
    {x} + {y} ; torch.stack([{x}, {y}], {d}) ; F.mse_loss({x}, {y}) ; F.smooth_l1_loss({x}, {y}, reduction="sum")
    torch.linalg.vecdot({x}, {y}, dim={d}) ; {x}.gather({d}, classes({y}, {x}.shape[{d}]))
"""


def template(w, table):
    return w.choice(text.strip() for line in table.strip().splitlines() for text in line.split(" ; "))


def unary(w):
    x = w.pick()
    w.assign(template(w, UNARY).format(x=x), x.varying)


def along(w, table=ALONG, x=None):
    x = x or w.pick(lambda x: x.ndim)
    d, e = (w.dim(x) - x.ndim * w.chance(3) for _ in "de")
    return w.assign(template(w, table).format(x=x, d=d, e=e, k=w.number(0, 2)), x.varying)


def view(w, x=None):
    return along(w, VIEWS, x)


def reshape(w):
    x = w.pick(lambda x: None not in x.shape)
    left, shape = math.prod(x.shape), []
    for _ in range(w.number(0, 3)):
        shape.append(w.choice([n for n in range(2, 25) if left % n == 0] + [1]))
        left //= shape[-1]
    w.assign(f"{x}.reshape({[*shape, -1 if left else 0]})", x.varying)


def split(w):
    x = w.pick(lambda x: x.ndim)
    d, parts = w.dim(x), w.number(2, 3)
    if not (n := x.shape[d]):
        raise Unfit
    calls = [f"chunk({parts}, {d})", f"tensor_split({parts}, {d})", f"unbind({d})"]
    call = w.choice([*calls, f"split({[n - n // 3 * (parts - 1)] + [n // 3] * (parts - 1)}, {d})"])
    w.assign(f"{x}.{call}", x.varying, results=parts)


def broadcasting(w, x):
    """A value that broadcasts to `x`."""
    if w.chance(2):
        return w.partner([1 if n is None or w.chance(4) else n for n in x.shape[w.number(0, x.ndim) :]])
    return w.pick(lambda y: y.shape == x.shape) if None in x.shape else w.partner(x.shape)


def binary(w):
    x = w.pick()
    x, y, varying = w.together(x, broadcasting(w, x))
    w.assign(template(w, BINARY).format(x=x, y=y), varying)


def alike(w):
    x = w.pick(lambda x: x.ndim)
    d = w.dim(x)
    x, y, varying = w.together(x, w.partner(x.shape))
    w.assign(template(w, ALIKE).format(x=x, y=y, d=d), varying)


def concatenate(w):
    x = w.pick(lambda x: x.ndim)
    d = w.dim(x)
    x, y, varying = w.together(x, w.partner([w.size() if i == d else n for i, n in enumerate(x.shape)]))
    w.assign(f"torch.cat([{x}, {y}], {d})", varying)


def linear(w, x=None):
    x, n = x or w.pick(lambda x: x.ndim), w.size()
    weights = [w.partner((n, x.shape[-1])), *([w.partner((n,))] if w.chance(2) else [])]
    *operands, varying = w.together(x, *weights)
    return w.assign(f"F.linear({', '.join(operands)})", varying)


def layers(w):
    """Several weights in a row, which is what buckets, prefetching and regathering act on."""
    x = w.pick(lambda x: x.ndim)
    for _ in range(w.number(2, 3)):
        x = linear(w, x)
        x = w.assign(f"{x}.tanh()", x.varying)


def tensor_parallel(w):
    """A column-parallel and a row-parallel layer, which is what chunks and deferred weight gradients act on."""
    x = w.pick(lambda x: x.ndim > 1 and x.shape[-1] is not None)
    axis, hidden = w.choice(axis for axis in w.mesh.shape if axis not in x.varying), w.size()
    outside = f"<{axis}: {w.choice(['I', f'S({w.number(0, x.ndim - 2)})'])}>"
    x = y = w.assign(f'sl.reshard({x}, "{outside}")', x.varying)
    for dim, shape in enumerate([(hidden, x.shape[-1]), (x.shape[-1], hidden)]):
        y, weight, varying = w.together(y, w.partner(shape))
        if axis in varying:
            raise Unfit
        rows = f"{y}.tanh()" if dim else f'sl.reshard({y}, "<{axis}: R>")'
        y = w.assign(f'F.linear({rows}, sl.reshard({weight}, "<{axis}: S({dim})>"))', varying)
    x, y, varying = w.together(x, y)
    w.assign(f'{x} + sl.reshard({y}, "{outside}")', varying)


def mixed_precision(w):
    """Casts that a gather can absorb. `Program.rtol` allows for their rounding."""
    x = w.pick(lambda x: x.ndim)
    x, weight, varying = w.together(x, w.partner((w.size(), x.shape[-1])))
    forms = ["F.linear({0}.float(), {1}.float()).double()", "F.linear({0}, {1}.float().double()) + {1}.float().sum()"]
    w.assign(w.choice(forms).format(x, weight), varying)


def by_size(w):
    """Ragged pieces take different branches, so their ranks run different graphs."""
    x = w.pick(lambda x: None in x.shape)
    d = x.shape.index(None)
    y = broadcasting(w, x)
    if y.varying - x.varying:
        raise Unfit
    y = w.together(x, y)[1]
    longer, shorter = w.choice([(f"({x} * {y}).tanh().sin()", f"{x} + {y}"), (f"{x}.cos() * {y}", f"{x} * 2")])
    w.assign(f"{longer} if {x}.shape[{d}] % 2 else {shorter}", x.varying)


def matmul(w):
    x = w.pick(lambda x: x.ndim)
    k, n = x.shape[-1], w.size()
    x, y, varying = w.together(x, w.partner(w.choice([(k, n), (k,), (*x.shape[:-2], k, n)])))
    w.assign(f"{x} @ {y}", varying)


def einsum(w):
    x = w.pick(lambda x: x.ndim)
    sizes = dict(zip("abcde", x.shape)) | {"z": w.size()}
    second = [letter for letter in reversed(sizes) if sizes[letter] is not None and w.chance(2)]
    first = list(sizes)[:-1]
    result = [letter for letter in sizes if letter in first + second and not w.chance(3)]
    x, y, varying = w.together(x, w.partner([sizes[letter] for letter in second]))
    w.assign(f'torch.einsum("{"".join(first)},{"".join(second)}->{"".join(result)}", {x}, {y})', varying)


def norm(w):
    x = w.pick(lambda x: x.ndim)
    shape, name = x.shape[-w.number(1, min(2, x.ndim)) :], w.choice(["layer_norm", "rms_norm"])
    x, weight, varying = w.together(x, w.partner(shape))
    w.assign(f"F.{name}({x}, {x}.shape[-{len(shape)}:], {weight}, eps=0.1)", varying)


def batch_norm(w):
    x = w.pick(lambda x: x.ndim > 1)
    x, weight, varying = w.together(x, w.partner(x.shape[1:2]))
    w.assign(f"F.batch_norm({x}, None, None, {weight}, training=True, eps=0.1)", varying)


def look_up(w):
    table = w.pick(lambda x: x.ndim == 2 and x.shape[0])
    rows = f"{table}.shape[0]"
    table, x, varying = w.together(table, w.pick())
    form = w.choice(["F.embedding({0}, {1})", "F.embedding({0}, {1}, padding_idx=0)", "{1}[{0}]"])
    w.assign(form.format(f"classes({x}, {rows})", table), varying)


def cross_entropy(w):
    x = w.pick(lambda x: x.ndim > 1 and x.shape[1])
    count = f"{x}.shape[1]"
    options = w.choice(["", ', reduction="none"', ', reduction="sum", ignore_index=0', ", label_smoothing=0.1"])
    x, y, varying = w.together(x, w.partner((x.shape[0], *x.shape[2:])))
    w.assign(f"F.cross_entropy({x}, classes({y}, {count}){options})", varying)


def attention(w):
    q = w.pick(lambda x: x.ndim > 1)
    *operands, varying = w.together(q, w.partner(q.shape), w.partner(q.shape))
    w.assign(f"F.scaled_dot_product_attention({', '.join(operands)}, is_causal={w.chance(2)})", varying)


def convolution(w):
    x = w.pick(lambda x: x.ndim in (2, 3))
    x, kernel, varying = w.together(x, w.partner((w.size(), x.shape[-2], w.number(1, 2))))
    w.assign(f"F.conv1d({x}, {kernel}, padding={w.number(0, 1)})", varying)


def random_numbers(w):
    """Only whole values have the numbers that one device would draw."""
    x = w.pick(lambda x: not x.varying)
    w.assign(w.choice([f"F.dropout({x}, 0.3)", f"{x} * torch.rand({x}.shape, dtype={x}.dtype)"]), ())
