"""Counts the sweep's results, and writes them into docs/models.md."""

import collections
import pathlib
import textwrap

import torch
import transformers

from tests.architectures.sweep import CRASHED, FLAT, GROWS, NOT_PLANNED, REFUSED, RIGHT, SIZES, STOPPED, WRONG

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "models.md"
START = "<!-- `python -m tests.architectures --publish` writes from here. -->"


def fails(result):
    return result.get("verdict") in (WRONG, CRASHED)


def falls_short(result):
    """Whether a model that was built has failed a check, or has not had them all."""
    right = result.get("verdict") == RIGHT and result["batches"] == len(SIZES)
    return result["built"] and not (right and result.get("scaling") == FLAT)


def _having(results, key, *values):
    return [name for name, result in sorted(results.items()) if result.get(key) in values]


def _table(results, key, values, subject):
    counts = collections.Counter(result[key] for result in results.values() if key in result)
    rows = [f"| {value} | {counts[value]} | {counts[value] / counts.total():.1%} |" for value in values if counts]
    return "\n".join([f"| of {counts.total()} {subject} | count | share |", "|---|--:|--:|", *rows] * bool(rows))


def summary(results):
    built = len(_having(results, "built", True))
    parts = [
        f"Built: {built} of {len(results)} architectures.",
        _table(results, "verdict", (RIGHT, REFUSED, CRASHED, WRONG), "compared with one device"),
        _table(results, "scaling", (FLAT, GROWS, NOT_PLANNED), "planned from dp=2 to dp=64"),
    ]
    return "\n\n".join(filter(None, parts))


def _paragraph(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def _listed(title, names, remark=""):
    return [f"### {title} ({len(names)})", _paragraph(f"{remark} {_names(names)}".strip())] * bool(names)


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _explained(title, names, explain):
    rows = [f"| `{name}` | {explain(name).replace('|', '/')} |" for name in names]
    return [f"### {title} ({len(names)})", "\n".join(["| architecture | why |", "|---|---|", *rows])] * bool(names)


def render(results):
    def error(name):
        return results[name]["detail"].splitlines()[0].split(". ")[0].replace("ShardTypeError: ", "")

    def growth(name):
        ratios, *lines = results[name]["growth"].splitlines()
        return f"{ratios}, from `{lines[-1].partition('.py:')[2].partition(': ')[2]}`" if lines else ratios

    built, right = _having(results, "built", True), _having(results, "verdict", RIGHT)
    unbuilt = _having(results, "built", False)
    needs_a_package = [name for name in unbuilt if "ImportError" in results[name]["why not"]]
    unplanned = _having(results, "scaling", NOT_PLANNED)
    stopped = [name for name in unplanned if results[name]["growth"] == STOPPED]
    unfinished = [
        name for name in built if results[name].get("batches") != len(SIZES) or "scaling" not in results[name]
    ]
    facts = (
        f"These are the results with transformers {transformers.__version__} and torch {torch.__version__} on a CPU. "
        f"Of the models that were built, {len(_having(results, 'plan', True))} have a tensor-parallel plan, "
        f"{len(_having(results, 'experts', True))} have experts, and "
        f"{len(_having(results, 'training', False))} ran in eval mode."
    )
    parts = [
        _paragraph(facts),
        summary(results),
        *_explained("Wrong or crashed", _having(results, "verdict", WRONG, CRASHED), error),
        *_explained("Refused", _having(results, "verdict", REFUSED), error),
        *_explained("A rank's memory or work grows", _having(results, "scaling", GROWS), growth),
        *_listed("Not planned, since they are refused without values", [n for n in unplanned if n not in stopped]),
        *_listed("Not planned within the time and memory allowed", stopped),
        *_listed("Given only some of the checks", unfinished),
        *_listed("Mixtures of experts", _having(results, "experts", True)),
        *_listed("Compared in float64", _having(results, "float64", True)),
        *_listed("Given text alone, though they take images or sound", [n for n in built if results[n]["left out"]]),
        *_listed("Not built, for want of a package", needs_a_package),
        *_listed("Not built, for want of a config or a batch", [n for n in unbuilt if n not in needs_a_package]),
        *_listed("Right", right),
    ]
    return "\n\n".join(parts) + "\n"


def write(results, page=PAGE):
    page.write_text(f"{page.read_text().partition(START)[0]}{START}\n\n{render(results)}")
