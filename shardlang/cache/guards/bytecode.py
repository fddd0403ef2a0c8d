"""Lists the variables and attributes that one function's bytecode uses."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

Path = tuple[str, ...]
"""A variable and the attributes after it: `self.config.depth` is `("self", "config", "depth")`."""

_SKIPPED = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP")
_STATEMENT_ENDS = ("STORE_", "POP_", "RETURN_", "JUMP_", "YIELD_", "FOR_", "COPY", "DUP_")
_RECORDERS = ("append", "appendleft", "add", "extend", "insert", "update")
_ITEM_UPDATES = (("STORE_SUBSCR", None), ("COPY", 2), ("DUP_TOP_TWO", None))
_READS_BY_NAME = {"getattr", "hasattr"}
_READS_ALL = {"vars", "dir"}
_READS_UNKNOWN = {"__getattribute__", "__reduce_ex__", "attrgetter", "methodcaller", "dumps", "format_map"}
_READS_GLOBALS = {"globals", "eval", "exec"}
_EXCEPT_CLAUSES = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_CATCHES_TYPE_ERROR = ("TypeError", "Exception", "BaseException")
_LETTERS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF"), "v"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "a"),
    **dict.fromkeys(("CALL", "CALL_FUNCTION"), "("),
    **dict.fromkeys(("FORMAT_VALUE", "FORMAT_SIMPLE"), "f"),
    "LOAD_CONST": "c",
    "BUILD_STRING": "s",
}
_LOOKUP = re.compile(r"v(va*)(c|va*|(?:c|va*f)+s)(c|va*|e)?\(")
"""`getattr(a.b, name)`, with or without a default, in one letter for each instruction."""
_FORMAT_FIELD = re.compile(r"\{(\w*\.[\w.]+)")
_FORMATTED = re.compile(r"vva*\(a?f")
"""`{type(a.b)}` or `{type(a.b).__name__}` in an f-string."""
_FIRST_ARGUMENT = re.compile(r"v(va*)")


class _Step(NamedTuple):
    op: str
    value: Any
    joins: bool
    """Whether a jump lands here, so that the step before may not have run."""


@attrs.define
class Usage:
    """What a function uses. A name maps to whether it is read, rather than only set or added to."""

    globals: dict[str, bool] = attrs.Factory(dict)
    variables: dict[str, bool] = attrs.Factory(dict)
    """Closed-over variables, here and in the functions defined inside."""
    attributes_of: dict[str, dict[str, bool]] = attrs.Factory(dict)
    """The attributes taken directly from an argument, a global or a closed-over variable."""
    attributes: dict[str, bool] = attrs.Factory(dict)
    """Those taken from anything else, which may be any object."""
    lookups: list[tuple[Path | None, Path | None]] = attrs.Factory(list)
    """The object and the name of each computed access, such as `getattr` or `vars`. None stands for unknown."""
    imports: list[tuple[str, int]] = attrs.Factory(list)
    """Each module's name, and the dots before it."""
    assigned: set[str] = attrs.Factory(set)
    given_to_next: set[str] = attrs.Factory(set)
    reads_any_global: bool = False
    identity_tests: list[tuple[Path | None, Path | None]] = attrs.Factory(list)
    """The operands of each `is`, unless one is a constant or like `type(self).forward`."""
    depends_on_exact_types: bool = False
    """Whether it could act otherwise on a symbolic size than on an `int`, if it met one."""


@functools.lru_cache(maxsize=4096)
def usage_of(code: types.CodeType) -> Usage:
    steps, usage = _steps(code), Usage()
    letters = "".join(map(_letter, steps))
    fixed = _fixed_variables(code, steps)
    usage.depends_on_exact_types = "SymInt" in code.co_names or _depends_on_exact_types(steps, letters)

    def path(start: int, end: int) -> Path | None:
        is_fixed = steps[start].value in fixed and not any(step.joins for step in steps[start + 1 : end + 1])
        return tuple(step.value for step in steps[start:end]) if is_fixed else None

    def path_before(end: int) -> Path | None:
        start = len(letters[:end].rstrip("a")) - 1
        return path(start, end) if letters[start] == "v" else None

    def note_attribute(name: str, owner: Path | None, read: bool) -> None:
        _note(
            usage.attributes_of.setdefault(owner[0], {}) if owner and len(owner) == 1 else usage.attributes, name, read
        )

    def note_lookup(index: int) -> None:
        found = _LOOKUP.match(letters, index)
        # With another count, the call is one among the arguments.
        if found is None or steps[found.end() - 1].value != 2 + bool(found[3]):
            usage.lookups.append((None, None))
        elif found[2] == "c" and not any(step.joins for step in steps[index + 1 : found.end()]):
            note_attribute(str(steps[found.start(2)].value), path(*found.span(1)), True)
        else:
            usage.lookups.append((path(*found.span(1)), None if found[2][-1] in "cs" else path(*found.span(2))))

    for index, (op, value, _) in enumerate(steps):
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"):
            _note(usage.globals, value, op.startswith("LOAD") and not _only_updates(steps, index))
            usage.reads_any_global |= value in _READS_GLOBALS
            argument = _FIRST_ARGUMENT.match(letters, index)
            is_only_argument = argument and steps[argument.end()][:2] in (("CALL", 1), ("CALL_FUNCTION", 1))
            if value in _READS_BY_NAME:
                note_lookup(index)
            elif value in _READS_ALL or value in _READS_UNKNOWN or value in _READS_GLOBALS:
                known = argument and is_only_argument and value in _READS_ALL
                usage.lookups.append((path(*argument.span(1)) if argument and known else None, None))
            elif value == "next" and argument:
                usage.given_to_next.add(steps[argument.end() - 1].value)
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
            owner = path_before(index)
            note_attribute(value, owner, op.startswith("LOAD") and not _only_updates(steps, index))
            if op == "STORE_ATTR":
                usage.assigned.add(value)
            elif value == code.co_name == "__getattribute__":
                usage.lookups.append((code.co_varnames[:1], None))
            elif value == "__dict__" or value in _READS_UNKNOWN:
                usage.lookups.append((owner if value == "__dict__" else None, None))
        elif op in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            note_attribute(value, None, True)
            if value in _READS_UNKNOWN:
                usage.lookups.append((code.co_varnames[:1] or None, None))
        elif op == "IMPORT_NAME":
            usage.imports.append((value, steps[index - 2].value))
        elif op == "LOAD_CONST" and isinstance(value, str) and "format" in code.co_names:
            for field in _FORMAT_FIELD.findall(value):
                usage.attributes.update(dict.fromkeys(field.split(".")[1:], True))
        elif op == "MATCH_CLASS":
            usage.lookups.append((None, None))
        elif op == "IS_OP":
            start = len(letters[:index].rstrip("a")) - 1
            of_class = letters[start - 2 : index] == "vv(a" and steps[start - 2].value == "type"
            if not (letters[start] == "c" or of_class) or steps[index].joins:
                usage.identity_tests.append((path_before(start) if letters[start] == "v" else None, path_before(index)))
    for inner in _nested(code) if code.co_freevars else ():
        inner_steps = steps if inner is code else _steps(inner)
        for index, (op, value, _) in enumerate(inner_steps):
            if op.endswith("DEREF"):
                _note(usage.variables, value, op.startswith("LOAD") and not _only_updates(inner_steps, index))
    return usage


def _depends_on_exact_types(steps: Sequence[_Step], letters: str) -> bool:
    """Whether a function tests what `type` gives, or may catch the `TypeError` of C code that needs a plain number."""
    used = [(index, step.value) for index, step in enumerate(steps) if step.op == "LOAD_GLOBAL"]
    for index in (index for index, name in used if name == "type"):
        is_called = letters[index + 1] in "vc" and steps[index + 1].value not in ("self", "cls")
        if is_called and not _FORMATTED.match(letters, index):
            return True
    catches = any(step.op in _EXCEPT_CLAUSES for step in steps)
    return catches and any(name in _CATCHES_TYPE_ERROR for _, name in used)


def _note(names: dict[str, bool], name: str, read: bool) -> None:
    names[name] = read or names.get(name, False)


def _steps(code: types.CodeType) -> list[_Step]:
    """The instructions, without what differs between Python releases."""
    steps: list[_Step] = []
    joins = False
    for step in dis.get_instructions(code):
        joins |= step.is_jump_target
        if step.opname in _SKIPPED:
            continue
        # `a.n += 1` copies `a` before it loads `n`.
        if step.opname == "LOAD_ATTR" and steps[-1] in (("COPY", 1, False), ("DUP_TOP", None, False)):
            steps.pop()
        # From Python 3.13, one instruction may load or store two local variables.
        fast = re.findall(r"(?:LOAD|STORE|DELETE)_FAST", step.opname)
        values = step.argval if len(fast) == 2 else [step.argval]
        for op, value in zip(fast or [step.opname.replace("LOAD_SMALL_INT", "LOAD_CONST")], values):
            steps.append(_Step(op, value, joins))
            joins = False
    return steps


def _letter(step: _Step) -> str:
    return "e" if step.op.startswith("BUILD_") and step.value == 0 else _LETTERS.get(step.op, "-")


def _fixed_variables(code: types.CodeType, steps: Sequence[_Step]) -> set[str]:
    """The variables that keep the value that they have when the function is entered."""
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    names = {*code.co_varnames[:count], *code.co_freevars, *(s.value for s in steps if s.op == "LOAD_GLOBAL")}
    inner = [step for own in _nested(code) if own is not code and own.co_freevars for step in _steps(own)]
    stores = [s for s in steps if s.op.startswith(("STORE_", "DELETE_")) and not s.op.endswith("_ATTR")]
    return names - {step.value for step in stores} - {step.value for step in inner if step.op == "STORE_DEREF"}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _only_updates(steps: Sequence[_Step], index: int) -> bool:
    """Whether the load at `index` is that of `n += 1`, `log.append(x)`, `log[key] = x` or `log[key] += 1`."""
    load, following = steps[index], steps[index + 1]
    if following.op in ("LOAD_ATTR", "LOAD_METHOD"):
        return following.value in _RECORDERS
    if following.op.startswith("LOAD_") and steps[index + 2][:2] in _ITEM_UPDATES:
        return True
    end = next((steps[i] for i in range(index, len(steps)) if steps[i].op.startswith(_STATEMENT_ENDS)), load)
    return end.op == load.op.replace("LOAD", "STORE") and end.value == load.value
