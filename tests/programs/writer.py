"""Writes a program statement by statement, and keeps only what is legal on one device.

Each statement is first tried on shadows: plain tensors with the shapes, strides and aliases of the real ones, one
set for each `V` piece. Nothing here asks the tracer, so a program that it refuses has found a fault too.
"""

import contextlib
import types
import warnings

import attrs
import torch

import shardlang as sl
from shardlang.language.chunks import Split, local_size
from shardlang.language.placement import Placement
from shardlang.testing.strategies import chosen_type
from tests.programs import prelude
from tests.programs.program import Parameter
from tests.programs.promise import Stored

MOST_ELEMENTS = 1500
MOST_DIMENSIONS = 5


class Unfit(Exception):
    """The step cannot be applied to the values that it drew."""


@attrs.frozen(eq=False)
class Variable:
    name: str
    varying: frozenset
    shadows: tuple

    @property
    def shape(self):
        """None stands for a size in which the pieces differ."""
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(s.shape for s in self.shadows)))

    @property
    def ndim(self):
        return self.shadows[0].ndim

    @property
    def memories(self):
        return {shadow.untyped_storage() for shadow in self.shadows}

    def __str__(self):
        return self.name


class Writer:
    def __init__(self, rng, mesh, may_vary, sizes):
        self.stage = 0
        self.rng, self.mesh, self.grid, self.may_vary, self.sizes = rng, mesh, mesh.backend.shape, may_vary, sizes
        self.places = list(self.grid.members({}, may_vary))
        self.scopes = [self._scope(place) for place in self.places]
        self.outside, self.parameters, self.body = [], [], []
        self.variables, self.visible, self.read = [], [], set()
        self.depth, self.count = 0, 0
        self.closes_over = True
        """Whether a statement may use what was made outside the function that it stands in."""
        self.frozen = set()
        """Memory that must not be written: the caller's, and whatever autograd has saved."""

    def _scope(self, place):
        def fresh(x, dim=None, size=None):
            shape = [size if d == dim else n for d, n in enumerate(x.shape)]
            return torch.full(shape, 0.5, dtype=x.dtype, requires_grad=x.requires_grad).clone()

        def chunk(x, dim, axes, blocks=(1,)):
            splits = [Split(axis, self.grid.size(axis), blocks) for axis in axes]
            return fresh(x, dim, local_size(x.shape[dim], splits, place))

        shadow_sl = types.SimpleNamespace(reshard=lambda x, _: x, axis_index=lambda _: torch.tensor(1))
        return {**vars(prelude), "sl": shadow_sl, "fresh": fresh, "chunk": chunk}

    def number(self, low, high):
        if high < low:
            raise Unfit
        return self.rng.randint(low, high)

    def choice(self, options):
        options = list(options)
        return options[self.number(0, len(options) - 1)]

    def chance(self, one_in):
        return self.number(1, one_in) == one_in

    def size(self):
        return self.choice(self.sizes)

    def dim(self, x):
        return self.number(0, x.ndim - 1)

    def name(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    def pick(self, fits=lambda x: True):
        """A value in scope, more often a recent one."""
        fitting = [x for x in reversed(self.visible) if fits(x)]
        x = fitting[min(self.number(0, len(fitting) - 1), self.number(0, len(fitting) - 1))]
        self.read.add(x)
        return x

    def partner(self, shape):
        """A value of `shape`: one in scope, or a new argument."""
        if None in shape:
            raise Unfit
        shape = tuple(shape)
        if any(x.shape == shape for x in self.visible) and not self.chance(3):
            return self.pick(lambda x: x.shape == shape)
        x = self.argument(shape)
        self.read.add(x)
        return x

    def together(self, *operands):
        """The operands' texts, with each that is not `V` where another is made whole there, and the axes."""
        varying, texts = frozenset().union(*(x.varying for x in operands)), []
        for x in operands:
            entries = ", ".join(f"{axis}: {self.choice('RI')}" for axis in sorted(varying - x.varying))
            texts.append(f'sl.reshard({x}, "<{entries}>")' if entries else x.name)
        return *texts, varying

    def full_type(self, shape, varying=()):
        """The entries of a type that places every axis but `varying`."""
        ways = {axis: size for axis, size in self.mesh.shape.items() if axis not in varying and axis != "stage"}
        entries = list(chosen_type(self.choice, ways, shape, "IRPSA" if "pp" in self.grid.axes else "IRPS").entries)
        if "stage" in self.grid.axes:
            self.stage += self.chance(3)
            entries.append(
                ("stage", Placement("I") if self.chance(5) else Placement.at(self.stage, self.grid.size("stage")))
            )
        return entries

    def some_type(self, shape, varying=()):
        """A type that a value of `shape` can be given, whatever its layout."""
        if self.chance(2):
            return str(sl.Type(self.full_type(shape, varying)))
        return str(sl.Type(entry for entry in self.full_type([None] * len(shape), varying) if self.chance(2)))

    def argument(self, shape, varying=()):
        """A new input: a tensor from outside, a fully sharded weight, or an argument of any type."""
        if not self.closes_over:
            raise Unfit
        name, style, requires_grad = self.name("a"), self.number(0, 9), not self.chance(7)
        shadow = f"{name} = torch.full({shape}, 0.5, dtype=torch.float64, requires_grad={requires_grad})"
        if style == 9 and not varying:
            self.outside.append(f"{name} = randn(*{shape}, seed={self.count}).requires_grad_({requires_grad})")
        else:
            stored, wanted = [f"{axis}: {p}" for axis, p in self.full_type(shape, varying)], "<>"
            if varying:
                wanted = "<" + ", ".join(f"{axis}: V" for axis in varying) + ">"
                if shape and self.chance(2):
                    dim = self.number(0, len(shape) - 1)
                    stored = [f"{axis}: {p}" for axis, p in self.full_type([None] * len(shape), varying)]
                    stored = [f"{axis}: S({dim})" for axis in varying] + stored
                    shadow += f"; {name} = chunk({name}, {dim}, {varying})"
                else:
                    stored += [f"{axis}: V" for axis in varying]
            elif style in (1, 2, 3) and shape:
                stored, wanted = [f"{self.grid.axes[0]}: S(0)"], f"<{self.grid.axes[0]}: R>"
                if len(self.grid.axes) > 1 and self.chance(2):
                    stored.insert(0, f"{self.grid.axes[1]}: S({self.number(0, len(shape) - 1)})")
            elif style in (4, 5):
                stored = []
            elif style in (6, 7):
                wanted = self.some_type(shape)
            self.parameters.append(Parameter(name, wanted, Stored(shape, f"<{', '.join(stored)}>", requires_grad)))
        with torch.enable_grad():
            self.rehearse(shadow)
        return self.bind(name, varying, frozen=True)

    def rehearse(self, statement):
        def save(tensor):
            self.frozen.add(tensor.untyped_storage())
            return tensor.detach()

        try:
            with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                code = compile(statement, "<shadow>", "exec")
                for scope in self.scopes:
                    exec(code, scope)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit from error

    def bind(self, name, varying, frozen=False):
        """Brings a rehearsed variable into scope."""
        x = Variable(name, frozenset(varying), tuple(scope[name] for scope in self.scopes))
        if x.ndim > MOST_DIMENSIONS or len({shadow.ndim for shadow in x.shadows}) > 1:
            raise Unfit
        if any(shadow.numel() > MOST_ELEMENTS or not shadow.isfinite().all() for shadow in x.shadows):
            raise Unfit
        self.variables.append(x)
        self.visible.append(x)
        if frozen:
            self.frozen |= x.memories
        return x

    def line(self, text):
        self.body.append("    " * self.depth + text)

    def assign(self, expression, varying, shadow=None, results=1):
        """Adds `v = expression`. `shadow` stands for an expression that needs a mesh."""
        names = [self.name("v") for _ in range(results)]
        self.rehearse(f"{', '.join(names)} = {shadow or expression}")
        with self.all_or_nothing():
            made = [self.bind(name, varying) for name in names]
        self.line(f"{', '.join(names)} = {expression}")
        return made[0]

    @contextlib.contextmanager
    def all_or_nothing(self):
        visible, lines = list(self.visible), len(self.body)
        try:
            yield
        except Unfit:
            self.visible, self.body = visible, self.body[:lines]
            raise

    @contextlib.contextmanager
    def indented(self):
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
