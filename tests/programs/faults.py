"""Says what is wrong with a program, and cuts it down to the statements that show it."""

import re
import warnings
from unittest import mock

import attrs

import shardlang as sl
from shardlang.passes import pipeline
from tests.programs.promise import values

REFUSALS = {
    "does not come out the same on ranks": lambda program: program.ragged and _refused_as_traced(program),
    "its ranks then go different ways": lambda program: program.ragged,
    "writes, without a gradient, into": lambda program: "detach()" in program.source,
    "into a tensor that was detached": lambda program: "detach()" in program.source,
}
"""What the language refuses and the writer cannot foresee, and the programs in which it can happen."""
_PARTICULARS = re.compile(
    r"^program\(\) on [^:]*: | from (all )?the result.*?(?=,)|, laid out as <.*?>,| on rank.*|<.*?>|\[.*?\]|\w*\d+"
)


def _refused_as_traced(program):
    """Ranks whose traces agree must not be parted by an optimisation."""
    with mock.patch.object(pipeline, "PASSES", ()), sl.Mesh.simulated(program.mesh) as mesh:
        try:
            sl.shard_fn(program.function(), **program.options).plan(*values(mesh, program.arguments))
        except sl.ShardTypeError:
            return True
    return False


def refused(program, error):
    """Whether the language lets the program be refused with this error."""
    allowed = any(words in str(error) and applies(program) for words, applies in REFUSALS.items())
    return allowed and isinstance(error, sl.ShardTypeError)


def outcome(program, test):
    """The kind of fault that `test` finds, without the numbers and names that vary; or "right" or "refused"."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            test(program)
    except Exception as error:
        if refused(program, error):
            return "refused"
        words = _PARTICULARS.sub("", str(error).partition("\n")[0])
        return f"{type(error).__name__}: {' '.join(words.split())[:90]}"
    return "right"


def smallest(program, test):
    """A program that has the same kind of fault, and nothing left to take out."""
    kind, reduced = outcome(program, test), program
    while reduced is not None:
        program, reduced = reduced, next((p for p in _smaller(reduced) if outcome(p, test) == kind), None)
    return program


def _without(items, index, count=1):
    return items[:index] + items[index + count :]


def _pruned(program):
    """The program without the plain assignments and the parameters that nothing reads."""
    body = list(program.body)
    for index in reversed(range(len(body))):
        later = " ".join([*body[index + 1 :], *(name for name, _ in program.results)])
        if (made := re.match(r"(v\d+) = ", body[index])) and not re.search(rf"\b{made[1]}\b", later):
            del body[index]
    used = set(re.findall(r"\ba\d+", " ".join([*body, *(name for name, _ in program.results)])))
    return attrs.evolve(
        program,
        body=tuple(body),
        parameters=tuple(parameter for parameter in program.parameters if parameter.name in used),
        outside=tuple(line for line in program.outside if line.split()[0] in used),
    )


def _smaller(program):
    body, results = program.body, program.results
    changes = [{}]
    if len(results) > 1:
        changes += [{"results": (result,)} for result in results]
        changes += [{"results": _without(results, index)} for index in range(len(results))]
    else:
        earlier = re.findall(r"^v\d+", "\n".join(body), re.MULTILINE)
        changes += [{"results": ((name, "<>"),)} for name in earlier if int(name[1:]) < int(results[0][0][1:])]
    for index, line in reversed(list(enumerate(body))):
        inside = next((n for n, s in enumerate(body[index + 1 :]) if not s.startswith(" ")), 0)
        changes += [{"body": _without(body, index, 1 + inside * line.endswith(":"))}]
    changes += [{"later": _without(program.later, index)} for index in range(len(program.later))]
    changes += [{"options": {k: v for k, v in program.options.items() if k != name}} for name in program.options]
    candidates = (_pruned(attrs.evolve(program, **change)) for change in changes)
    return (candidate for candidate in candidates if candidate != program)
