"""Steps that are more than an expression: in-place updates, no_grad, prints, checkpoints and nested calls."""

import contextlib

import torch

from tests.programs import moves, ops
from tests.programs.writer import Unfit

MOST_DEPTH = 2
UPDATES = """
    {x}.mul_(0.5) ; {x}.add_(1) ; {x}.zero_() ; {x}.fill_(2) ; {x}.neg_() ; {x}.tanh_() ; {x}[0] = 3
    {x}[..., 1:] *= 2 ; {x}.masked_fill_({x} > 0.137, 1) ; {x}[None][{x}[None] > 0.137] = 0 ; {x}.clamp_(max=0.137)
    {x}[[0]] += 1 ; {x}.cumsum_(0)
"""
UPDATES_FROM = """
    {x}.add_({y}) ; {x}.sub_({y}, alpha=2) ; {x}.mul_({y}) ; {x}.copy_({y}) ; {x}[...] = {y} ; {x}[1:] += {y}.sum()
"""


def update(w):
    """Writes into a value or a view of it. Everything that shares its memory sees the change."""
    if w.chance(3) or all(x.memories & w.frozen for x in w.visible):
        x = w.pick()
        x = w.assign(f"{x}.clone()", x.varying)
    else:
        x = w.pick(lambda x: not x.memories & w.frozen)
    base = x
    for _ in range(w.number(0, 2)):
        with contextlib.suppress(Unfit):
            x = ops.view(w, x)
    if w.chance(2):
        statement = ops.template(w, UPDATES).format(x=x)
    else:
        y = ops.broadcasting(w, x)
        if y.memories & x.memories or y.varying - x.varying:
            raise Unfit
        statement = ops.template(w, UPDATES_FROM).format(x=x, y=w.together(x, y)[1])
    if not x.varying == base.varying or any(0 in shadow.stride() for shadow in x.shadows):
        raise Unfit
    w.rehearse(statement)
    w.line(statement)
    w.visible = [v for v in w.visible if _has_a_history(v)]
    w.read.discard(base)


def _has_a_history(x):
    """PyTorch forbids the use of some views, such as those of `chunk`, once their base has changed."""
    try:
        return [shadow.grad_fn for shadow in x.shadows]
    except RuntimeError:
        return False


def without_gradients(w):
    x = w.pick()
    w.line("with torch.no_grad():")
    with w.indented(), torch.no_grad():
        w.assign(w.choice(["{0}.sin()", "{0}.sum() * {0}", "{0}.softmax(0)"]).format(x), x.varying)


def show(w):
    """A print needs collectives that no result depends on."""
    w.line(f'sl.debug.print("{{}}", {w.pick()}.shape, {w.pick()})')


def _function(w, steps, parameters, closes_over=True):
    """Writes the body of an inner function. `parameters` are triples of a name, a shadow and the `V` axes."""
    if w.depth >= MOST_DEPTH:
        raise Unfit
    outer, closed_over, first = list(w.visible), w.closes_over, len(w.variables)
    try:
        w.visible, w.closes_over = outer * closes_over, closed_over and closes_over
        for name, shadow, varying in parameters:
            w.rehearse(f"{name} = {shadow}")
            w.bind(name, varying, frozen=True)
        with w.indented():
            steps(w, w.number(1, 4))
            inner = w.variables[first:]
            results = list(dict.fromkeys([w.visible[-1], w.pick(lambda x: x in inner)]))
            w.line(f"return {' '.join(f'{x},' for x in results)}")
    finally:
        w.visible, w.closes_over = [x for x in outer if _has_a_history(x)], closed_over
    return results


def _call(w, call, results):
    names = [w.name("v") for _ in results]
    for name, x in zip(names, results):
        w.rehearse(f"{name} = {x}")
        w.bind(name, x.varying, frozen=True)
    w.line(f"{' '.join(f'{name},' for name in names)} = {call}")


def checkpoint(w, steps):
    # It runs again in backward, on whatever its inputs hold by then.
    w.frozen.update(*(x.memories for x in w.visible))
    operands = [w.pick() for _ in range(w.number(1, 2))]
    name, parameters = w.name("f"), [(w.name("p"), x.name, x.varying) for x in operands]
    w.line(f"def {name}({', '.join(name for name, _, _ in parameters)}):")
    results = _function(w, steps, parameters)
    w.frozen.update(*(x.memories for x in w.variables))
    _call(w, f"checkpoint({name}, {', '.join(map(str, operands))}, use_reentrant=False)", results)


def nested_call(w, steps):
    name, arguments, parameters, annotated = w.name("f"), [], [], []
    for x in [w.pick() for _ in range(w.number(1, 2))]:
        text, shadow, varying, type = x.name, x.name, x.varying, w.some_type(x.shape, x.varying)
        if set(w.may_vary) - x.varying and w.chance(3):
            axis, split, pieces = moves.ready_to_vary(w, x)
            if pieces:
                text, shadow, varying, type = split, pieces, x.varying | {axis}, f"<{axis}: V>"
        arguments.append(text)
        parameters.append((w.name("p"), shadow, varying))
        annotated.append(f'{parameters[-1][0]}: "{type}"')
    at = len(w.body)
    w.line(f"def {name}({', '.join(annotated)}):")
    results = _function(w, steps, parameters)
    types = tuple(w.some_type(x.shape, x.varying) for x in results)
    w.body.insert(at, "    " * w.depth + f"@sl.shard_fn(out_types={types})")
    _call(w, f"{name}({', '.join(arguments)})", results)
