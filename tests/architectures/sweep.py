"""The checks of one architecture: its values against one device, and its plan as the number of ranks grows."""

import collections
import contextlib
import copy
import os
import re
import traceback

import torch

import shardlang as sl
from shardlang.hf.tp_plan import has_tp_plan
from shardlang.planning.alias_analysis import local_bytes
from tests.architectures.batches import LENGTH, ROWS
from tests.architectures.building import NotBuilt, Tiny, build, loss_of

RIGHT, WRONG, REFUSED, CRASHED = "right", "wrong", "refused", "crashed"
FLAT, GROWS, NOT_PLANNED = "flat", "grows", "not planned"
SIZES = ((ROWS, LENGTH), (6, 15), (8, 18))
"""The rows and the length of each batch. The second makes sizes symbolic, and the third may reuse that trace."""
TOLERANCE = 1e-4
"""Of a tensor's largest element."""
ROWS_A_RANK, RANKS, MOST_GROWTH = 8, (2, 64), 1.01
STOPPED = "Its process died, or ran out of time or memory."


def sweep(name, sizes=SIZES, scaling=True):
    """Yields what is known so far. Before each check comes the verdict that stands if the process dies in it."""
    yield {"built": False, "why not": STOPPED}
    try:
        tiny = build(name, layers=1)
        model, expected = copy.deepcopy(tiny.model), list(_on_one_device(tiny, sizes))
    except Exception as error:
        yield {"why not": str(error) if isinstance(error, NotBuilt) else _described(error)}
        return
    experts = any(re.search("Experts|Mo[Ee]Block|Router", type(module).__name__) for module in model.modules())
    facts = {"experts": experts, "plan": has_tp_plan(model), "training": model.training, "left out": tiny.left_out}
    yield facts | {"built": True, "why not": "", "arguments": list(tiny.batch(1))}
    if sizes:
        yield {"verdict": CRASHED, "detail": STOPPED, "batches": len(sizes)}
        outcome = _compare(copy.deepcopy(model), expected)
        if outcome["verdict"] == WRONG:
            # Rounding can tip a ReLU or a top-k, and batch norm over a few rows magnifies it. A fault stays in float64.
            exact = Tiny(_in_float64(copy.deepcopy(model)), lambda *size: _doubled(tiny.batch(*size)), "")
            yield outcome
            outcome = _compare(copy.deepcopy(exact.model), list(_on_one_device(exact, sizes))) | {"float64": True}
        yield {"float64": False} | outcome
    if scaling:
        yield {"scaling": NOT_PLANNED, "growth": STOPPED}
        rows = tiny.batch(ROWS_A_RANK)
        outcome = scaling_of(model, rows) | {"planned for": "training"}
        if "abstract mesh" in outcome["growth"]:
            # There are no values to read on such a mesh, and some models read only in training, or only their labels.
            rows.pop("labels", None)
            outcome = scaling_of(model.eval(), rows) | {"planned for": "evaluation"}
        yield outcome


def _in_float64(model):
    """Some models cast a layer's input to float32 themselves, so every layer casts it back."""
    for layer in model.modules():
        layer.register_forward_pre_hook(lambda _, args: tuple(map(_widened, args)))
    return model.double()


def _widened(x):
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def _doubled(batch):
    return {name: _widened(x) for name, x in batch.items()}


def _on_one_device(tiny, sizes):
    """Each batch with its results. A model of one fixed length gets other numbers of rows only."""
    for rows, length in sizes:
        batch = tiny.batch(rows)
        if length != LENGTH:
            with contextlib.suppress(Exception), torch.no_grad():
                copy.deepcopy(tiny.model)(**tiny.batch(rows, length))
                batch = tiny.batch(rows, length)
        yield batch, _step(tiny.model, batch)


def _step(model, batch):
    model.zero_grad()
    loss = loss_of(model(**{name: x.clone() for name, x in batch.items()}))
    loss.backward()
    found = {"the loss": loss} | {f"the buffer {name}": x for name, x in model.named_buffers()}
    for name, x in model.named_parameters():
        found[f"the gradient of {name}"] = x.new_zeros(()) if x.grad is None else x.grad
    return {name: (x.full() if isinstance(x, sl.Sharded) else x).detach().clone() for name, x in found.items()}


def _inputs(batch):
    return dict.fromkeys(batch, "<dp: S(0)>")


def _compare(model, expected):
    """A mixture's experts are divided over the axis of its batch."""
    own_plan = has_tp_plan(model)
    mesh = sl.Mesh.simulated({"dp": 2, "tp": 2} if own_plan else {"dp": 2})
    for number, (batch, wanted) in enumerate(expected, 1):
        try:
            if number == 1:
                types = sl.types_from_tp_plan(model, ep_axis="dp") if own_plan else None
                sl.parallelize(model, types, _inputs(batch), "dp", mesh)
            found = _step(model, batch)
        except Exception as error:
            verdict = REFUSED if isinstance(error, sl.ShardTypeError) else CRASHED
            return {"verdict": verdict, "detail": f"batch {number}: {_described(error)}"}
        if differences := differences_of(found, wanted):
            return {"verdict": WRONG, "detail": f"batch {number}: " + "\n".join(differences[:3])}
    return {"verdict": RIGHT, "detail": ""}


def differences_of(found, wanted):
    """The tensors that are off, worst first.

    A gradient that cancels to nothing, as that of a key's bias does, is held to the scale of the model's others.
    """
    scales = {name: x.double().nan_to_num(0, 0, 0).abs().max().item() for name, x in wanted.items() if x.numel()}
    floor = 0.01 * max(scale for name, scale in scales.items() if "gradient" in name)
    errors = {}
    for name, scale in scales.items():
        gap = (found[name].double() - wanted[name].double()).where(found[name] != wanted[name], 0)
        errors[name] = gap.nan_to_num(torch.inf).abs().max().item() / max(scale, floor * ("gradient" in name), 1e-30)
    off = sorted((name for name in errors if errors[name] > TOLERANCE), key=errors.get, reverse=True)
    return [f"{name} is off by {errors[name]:.1e} of its size" for name in off]


def plans_of(model, rows):
    """The plans under data parallelism on few ranks and on many, each of which has the batch `rows`."""
    for ranks in RANKS:
        parallel = sl.parallelize(copy.deepcopy(model), inputs=_inputs(rows), mesh=sl.Mesh.abstract({"dp": ranks}))
        yield sl.plan(parallel, **{name: torch.cat([x] * ranks) for name, x in rows.items()})


def activation_bytes(plan):
    """The peak without the weights and the arguments, which are here the whole batch."""
    return plan.peak_bytes - sum(map(local_bytes, plan.graph.inputs))


def scaling_of(model, rows):
    try:
        few, many = plans_of(model, rows)
        memory, flops = activation_bytes(many) / activation_bytes(few), many.flops / max(few.flops, 1)
    except Exception as error:
        return {"scaling": NOT_PLANNED, "growth": _described(error)}
    if max(memory, flops) <= MOST_GROWTH:
        return {"scaling": FLAT, "growth": ""}
    lines = [f"memory x{memory:.2f}, FLOPs x{flops:.2f}", *_growing_lines(few, many)]
    return {"scaling": GROWS, "growth": "\n".join(lines)}


def _growing_lines(few, many):
    """The lines whose tensors are larger with more ranks, though their operands are not."""
    sizes = collections.defaultdict(lambda: [0, 0])
    for index, plan in enumerate((few, many)):
        for node in (*plan.graph.constants, *plan.graph.nodes):
            for value in node.outputs:
                own = sizes[node.source, getattr(node, "name", "reshard"), len(value.shape)]
                own[index] = max(own[index], local_bytes(value))
    grown, lines = set(), {}
    for node in (*many.graph.constants, *many.graph.nodes):
        name = getattr(node, "name", "reshard")
        for value in node.outputs:
            before, after = sizes[node.source, name, len(value.shape)]
            if after > 4 * before:
                grown.add(value)
                if grown.isdisjoint(node.inputs):
                    lines.setdefault(node.source, f"{getattr(node, 'reason', name)} at {_place(node.source)}")
    return list(lines.values())[:6]


def _place(source):
    return f"{os.path.basename(source.file)}:{source.line}: {source.text[:110]}"


def _described(error):
    frames = traceback.extract_tb(error.__traceback__)
    shown = [
        next((f for f in reversed(frames) if part in f.filename), None) for part in ("/shardlang/", "/transformers/")
    ]
    places = [f"at {os.path.basename(f.filename)}:{f.lineno}: {f.line[:110]}" for f in shown if f]
    return "\n".join([f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", *places])
