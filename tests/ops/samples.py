"""Turns the entries of PyTorch's `op_db` into functions of tensors, and finds what one device gives for them."""

import contextlib
import random
import warnings
from unittest import mock

import attrs
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

ENTRIES = {op.full_name: op for op in database.op_db}
DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128, torch.float8_e4m3fn)
SEED = 7


@contextlib.contextmanager
def quietly():
    """Silences deprecation warnings, and stops random entries from seeding the generator themselves."""
    with (
        warnings.catch_warnings(),
        mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)),
    ):
        warnings.simplefilter("ignore")
        yield


@attrs.frozen(eq=False)
class Sample:
    label: str
    function: object
    """Takes `tensors`, and returns the op's result followed by the operands that it writes into."""
    tensors: list
    for_gradient: object
    """Takes from the op's result the part whose gradient is well defined."""
    defined: bool
    """False where the values are uninitialised memory."""

    @property
    def is_bfloat16(self):
        return any(t.dtype == torch.bfloat16 for t in self.tensors)

    def frozen(self):
        """The same call without gradients, for which some rules take another way."""
        return attrs.evolve(self, label=f"{self.label} without gradients", tensors=[t.detach() for t in self.tensors])


def identical(a, b):
    """Equal in every element, NaNs too."""
    if a.dtype == torch.complex32 or (a.is_floating_point() and a.itemsize == 1):
        a, b = a.to(torch.complex64), b.to(torch.complex64)
    return a.equal(b) or bool(a.isclose(b, 0, 0, True).all())


def _function(call, sample, written=()):
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    statics = tuple(None if i in places else leaf for i, leaf in enumerate(leaves))

    def function(*tensors):
        tensors = [t.clone() if i in written else t for i, t in enumerate(tensors)]
        given = dict(zip(places, tensors))
        first, args, kwargs = pytree.tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(statics)], spec)
        return call(first, *args, **kwargs), [tensors[i] for i in written]

    return function, [leaves[i] for i in places]


def _prepare(op, call, sample, label):
    """None for a sample that is sparse, or that one device cannot run."""
    function, tensors = _function(call, sample)
    if any(t.layout != torch.strided for t in tensors):
        return None
    tensors = [t.detach().clone(memory_format=torch.contiguous_format).requires_grad_(t.requires_grad) for t in tensors]
    copies = [t.detach().clone() for t in tensors]
    try:
        result, _ = function(*copies)
    except Exception:
        return None
    if any(isinstance(t, torch.Tensor) and t.layout != torch.strided for t in pytree.tree_leaves(result)):
        return None
    # Batch and instance norm write their running statistics without counting a version.
    tracks = "batch_norm" in op.name or "instance_norm" in op.name
    written = [i for i, (a, b) in enumerate(zip(copies, tensors)) if a._version or (tracks and not b.requires_grad)]
    function, _ = _function(call, sample, written)
    defined = "empty" not in op.name and not op.name.startswith("resize")
    return Sample(label, function, tensors, sample.output_process_fn_grad, defined)


def _room(sample):
    """How many ways there are to split a sample's first operand, and then all of them."""
    leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    counts = [sum(n > 1 for n in t.shape) if t.numel() else 0 for t in leaves if isinstance(t, torch.Tensor)]
    return counts[:1], sum(counts)


def why_unusable(name):
    """Why an entry has no sample."""
    if "sparse" in name:
        return "It takes or gives sparse tensors."
    return "One CPU cannot run its samples." if ENTRIES[name].supported_dtypes("cpu") else "It runs only on a GPU."


def samples(name, count, seed, dtypes=DTYPES, in_place=False):
    """Up to `count` samples of an entry: the one with the most dimensions, and a seeded choice of the others.

    They have the first of `dtypes` that the entry supports on a CPU. `in_place` takes the op's in-place form.
    """
    op = ENTRIES[name]
    dtype = next((dtype for dtype in dtypes if op.supports_dtype(dtype, "cpu")), None)
    call = op.inplace_variant if in_place else op.op
    if dtype is None or call is None:
        return []
    inexact = dtype.is_floating_point or dtype.is_complex
    gradient = (
        (op.supports_inplace_autograd if in_place else op.supports_autograd)
        and inexact
        and dtype in op.supported_backward_dtypes("cpu")
    )
    torch.manual_seed(seed)
    found = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=gradient, set_seed=False)))
    random.Random(f"{name} {seed}").shuffle(found)
    if found:
        found.insert(0, found.pop(max(range(len(found)), key=lambda i: _room(found[i][1]))))
    chosen = []
    for number, sample in found:
        if len(chosen) < count and (
            prepared := _prepare(op, call, sample, f"sample {number}" + " in place" * in_place)
        ):
            chosen.append(prepared)
    return chosen
