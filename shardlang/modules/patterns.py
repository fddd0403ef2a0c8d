"""Matches the globs of `types` and `inputs` against a module's names."""

from __future__ import annotations

import difflib
import fnmatch
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
from torch import nn

from shardlang.errors import nearest_names, refuse
from shardlang.language.types import Type
from shardlang.signatures.signature import parse_tree

_ARROW = re.compile(r"-+>|=>|→")


@attrs.frozen
class Boundary:
    """The types of the first tensor that enters a submodule, and of the first that leaves it."""

    entering: Type
    leaving: Type


def match_types(
    module: nn.Module, tensors: Collection[str], types: Mapping[str, Any]
) -> tuple[dict[str, Type], dict[str, Boundary]]:
    """The type of each parameter or buffer, and of each submodule, that a pattern matches. The last match wins."""
    if not isinstance(types, Mapping):
        advice = 'It reads like {"*.q_proj.weight": "<tp: S(0)>"}, and {} leaves every weight whole.'
        raise refuse(f"types must be a dict from patterns to types, but is a {type(types).__name__}.", advice)
    submodules = called_submodules(module)
    placed: dict[str, Type] = {}
    boundaries: dict[str, Boundary] = {}
    for pattern, text in types.items():
        if not isinstance(pattern, str):
            raise refuse(f"A pattern in types is a name or a glob, but got a {type(pattern).__name__}.")
        sides = _ARROW.split(text) if isinstance(text, str) else [text]
        if len(sides) > 2:
            raise refuse(f"The type for {pattern!r} has more than one arrow.", 'It reads like "<tp: I> -> <tp: S(1)>".')
        names, others = (tensors, submodules) if len(sides) == 1 else (submodules, tensors)
        found = matching(pattern, names)
        if not found:
            kind = "parameter or buffer" if len(sides) == 1 else "submodule"
            advice = nearest_names(pattern.strip(), filter(None, names))
            if matching(pattern, others):
                advice += (
                    '\nIt matches a submodule, whose type has an arrow: "<in> -> <out>".'
                    if len(sides) == 1
                    else "\nIt matches a parameter or buffer, whose type has no arrow."
                )
            raise refuse(f"The pattern {pattern!r} matches no {kind} of {type(module).__name__}.", advice)
        if len(sides) == 1:
            placed |= dict.fromkeys(found, Type.of(text))
        else:
            boundaries |= dict.fromkeys(outermost(found), Boundary(*(Type(side.strip()) for side in sides)))
    return placed, boundaries


def called_submodules(module: nn.Module) -> list[str]:
    """The names of the submodules that have a `forward`, which a container such as a ModuleList has not."""
    return [
        name
        for name, sub in module.named_modules(remove_duplicate=False)
        if type(sub).forward is not nn.Module.forward or "forward" in vars(sub)
    ]


def type_for(name: str, types: Mapping[str, Any]) -> Type | None:
    """The type that the last matching pattern gives to one parameter or buffer. `match_types` has checked them."""
    texts = [text for pattern, text in types.items() if matching(pattern, [name])]
    return next((Type.of(text) for text in reversed(texts) if not _ARROW.search(str(text))), None)


def matching(pattern: str, names: Collection[str]) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, pattern.strip()) and (name or not pattern.strip())]


def outermost(paths: Collection[str]) -> list[str]:
    """Leaves out the submodules of others, so that "layers.*" means the layers and not all of their parts."""
    every = set(paths)
    return [path for path in paths if not any(path[:at] in every for at, c in enumerate(path) if c == ".")]


def positional_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the arguments that `forward` takes by position."""
    parameters = inspect.signature(forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def match_inputs(module: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A pytree prefix of types for each argument that `inputs` names."""
    if not isinstance(inputs, Mapping):
        advice = 'It reads like {"input_ids": "<dp: S(0)>"}.'
        raise refuse(f"inputs must be a dict from argument names to types, but is a {type(inputs).__name__}.", advice)
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    typed = {str(name).strip(): parse_tree(types) for name, types in inputs.items()}
    for name in typed.keys() - names:
        # `**kwargs` takes any name, but one that is a slip away from a declared name is a slip.
        if not open_ended or not name.isidentifier() or difflib.get_close_matches(name.lower(), names, cutoff=0.85):
            raise refuse(f"{type(module).__name__}.forward has no argument {name!r}.", nearest_names(name, names))
    return typed
