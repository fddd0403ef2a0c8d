"""Writes the outcomes of a whole sweep into docs/ops.md."""

import collections
import pathlib
import textwrap

import torch

from tests.ops.sweep import CRASHED, FALLBACK, NO_SAMPLE, NOTHING_TO_SPLIT, REFUSED, RULE, VERDICTS, WRONG

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "ops.md"
MARK = "<!-- `python -m tests.ops` writes the rest of this page. -->\n"

_REFUSED = {
    "It gives a Python value that depends on the data.": "allclose equal item",
    "Its result's shape depends on the data.": "argwhere bincount masked_select nonzero unique unique_consecutive",
    "Some calls take a size or a mask from a tensor's values. The others work.": """
        __getitem__ index_put narrow nn.functional.one_hot repeat_interleave tensor_split
    """,
    'Only `driver="gels"` always works. Residuals depend on the rank, and `gelsy` would let replicas differ.': """
        linalg.lstsq linalg.lstsq.grad_oriented
    """,
    "It depends on how a tensor lies in memory, which sharding changes.": """
        as_strided as_strided.partial_views as_strided_copy as_strided_scatter resize_ resize_as_
    """,
}
REFUSALS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}
"""The entries that may be refused, and why. Any other refusal fails the sweep."""

_LABELS = {
    RULE: "right by a rule",
    FALLBACK: "right by the fallback",
    REFUSED: "refused",
    CRASHED: "crashed",
    WRONG: "silently wrong",
}


def fails(outcome):
    return outcome.verdict in (CRASHED, WRONG) or (outcome.verdict == REFUSED and outcome.name not in REFUSALS)


def summary(outcomes):
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    usable = sum(counts[verdict] for verdict in VERDICTS)
    rows = [(_LABELS[verdict], counts[verdict]) for verdict in VERDICTS]
    rows.insert(2, ("**right**", counts[RULE] + counts[FALLBACK]))
    return "\n".join(
        [
            f"| of {usable} usable entries | count | share |\n|---|--:|--:|",
            *(f"| {label} | {count} | {count / max(usable, 1):.1%} |" for label, count in rows),
        ]
    )


def _names(outcomes):
    return ", ".join(f"`{name}`" for name in sorted((outcome.name for outcome in outcomes), key=str.lower))


def _by_reason(outcomes, reason):
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[reason(outcome)].append(outcome)
    return "\n".join(
        ["| entries | why |\n|---|---|", *(f"| {_names(groups[why])} | {why} |" for why in sorted(groups))]
    )


def _paragraph(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def render(outcomes):
    def having(*verdicts):
        return [outcome for outcome in outcomes if outcome.verdict in verdicts]

    def how_gathered(outcome):
        return "Some call has no rule." if outcome.detail.startswith("No rule") else "Every split was gathered."

    ruled, unusable = having(RULE), having(NO_SAMPLE, NOTHING_TO_SPLIT)
    runs, splits, kept = (sum(getattr(o, field) for o in outcomes) for field in ("runs", "splits", "kept"))
    partly = sorted((o for o in ruled if o.kept < o.splits), key=lambda outcome: outcome.name.lower())
    nothing = "No operand has more than one element, so there is nothing to split. Its results were right."
    parts = [
        "## Results",
        _paragraph(
            f"With torch {torch.__version__} on a CPU, `op_db` has {len(outcomes)} entries, and the sweep made "
            f"{runs:,} runs. Of the {splits:,} right runs that split the first operand alone, {kept / splits:.1%} "
            "gathered nothing."
        ),
        summary(outcomes),
        "### Right by the fallback",
        _by_reason(having(FALLBACK), how_gathered),
        "### Refused",
        _by_reason(having(REFUSED), lambda outcome: REFUSALS.get(outcome.name, "Unexplained.")),
        f"### Not counted ({len(unusable)})",
        _by_reason(unusable, lambda outcome: outcome.detail or nothing),
        *(["### Crashed or wrong", _paragraph(_names(having(CRASHED, WRONG)))] * bool(having(CRASHED, WRONG))),
        "### Right by a rule, with some splits gathered",
        "Each name is followed by how many of the tried splits of its first operand gathered nothing.",
        _paragraph(", ".join(f"`{o.name}`&nbsp;{o.kept}/{o.splits}" for o in partly)),
        "### Right by a rule, with no split gathered",
        _paragraph(_names(o for o in ruled if o.kept == o.splits)),
    ]
    return "\n\n".join(parts) + "\n"


def write(outcomes, page=PAGE):
    page.write_text(page.read_text().partition(MARK)[0] + MARK + "\n" + render(outcomes))
