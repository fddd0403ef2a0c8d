"""A generated program. It prints as a script that reproduces it."""

import linecache

import attrs

from tests.programs import prelude
from tests.programs.promise import RTOL, RTOL_WITH_FLOAT32, Stored, hold


@attrs.frozen
class Parameter:
    name: str
    type: str
    stored: Stored


@attrs.frozen(repr=False)
class Program:
    mesh: dict
    options: dict
    outside: tuple
    """Statements that make the tensors that the function closes over."""
    parameters: tuple
    body: tuple
    results: tuple
    """Pairs of a variable and its type."""
    ragged: bool
    later: tuple = ()
    """For each call after the first, the sizes that it changes, and what to."""

    @property
    def arguments(self):
        return [parameter.stored for parameter in self.parameters]

    @property
    def source(self):
        parameters = ", ".join(f'{parameter.name}: "{parameter.type}"' for parameter in self.parameters)
        types = "".join(f'"{type}", ' for _, type in self.results)
        body = [*self.body, "return " + " ".join(f"{name}," for name, _ in self.results)]
        return "\n".join([*self.outside, f"def program({parameters}) -> ({types}):", *(f"    {s}" for s in body), ""])

    @property
    def rtol(self):
        return RTOL_WITH_FLOAT32 if ".float()" in self.source else RTOL

    def function(self):
        source, scope = self.source, dict(vars(prelude))
        linecache.cache["<program>"] = (len(source), None, source.splitlines(keepends=True), "<program>")
        exec(compile(source, "<program>", "exec"), scope)
        return scope["program"]

    def hold(self):
        return hold(self.function(), self.mesh, self.arguments, self.rtol, self.later, **self.options)

    def __repr__(self):
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        call = f"hold(program, {self.mesh}, {self.arguments}, {self.rtol}, {self.later}{options})"
        return f"\nfrom tests.programs.prelude import *\n{self.source}{call}\n"
