"""Writes the outcomes of a whole sweep into the manual: the totals in docs/ops.md, each entry in docs/op-results.md."""

import collections
import pathlib
import re
import textwrap

import torch

from tests.ops.sweep import CRASHED, FALLBACK, NO_SAMPLE, NOTHING_TO_SPLIT, REFUSED, RULE, VERDICTS, WRONG

DOCS = pathlib.Path(__file__).parents[2] / "docs"
OVERVIEW, RESULTS = "ops.md", "op-results.md"
START, END = "<!-- `python -m tests.ops` writes from here. -->\n", "<!-- `python -m tests.ops` writes up to here. -->\n"

_REFUSED = {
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
    RULE: "right, and some splits gather nothing",
    FALLBACK: "right, but with no rule or with every split gathered",
    REFUSED: "refused",
    CRASHED: "crashed",
    WRONG: "silently wrong",
}


def fails(outcome):
    return outcome.verdict in (CRASHED, WRONG) or (outcome.verdict == REFUSED and outcome.name not in REFUSALS)


def summary(outcomes):
    """The share of splits that gather nothing, and then the number of entries with each verdict."""
    splits, kept = sum(outcome.splits for outcome in outcomes), sum(outcome.kept for outcome in outcomes)
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    usable = sum(counts[verdict] for verdict in VERDICTS)
    rows = [(_LABELS[verdict], counts[verdict]) for verdict in VERDICTS]
    rows.insert(2, ("**right, in all**", counts[RULE] + counts[FALLBACK]))
    lead = (
        f"**{kept / splits:.1%} of the splits tried gather nothing.** The share is of the {splits:,} runs "
        "that split only an op's first operand and gave the right result. The others need an all-gather in the "
        "forward pass."
        if splits
        else "No run that split only an op's first operand gave a result."
    )
    return "\n".join(
        [
            _paragraph(lead) + "\n",
            f"| of {usable} usable entries in PyTorch's operator suite | count | share |\n|---|--:|--:|",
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
    """The page that lists every entry."""

    def having(*verdicts):
        return [outcome for outcome in outcomes if outcome.verdict in verdicts]

    def how_gathered(outcome):
        return "Some call has no rule." if outcome.detail.startswith("No rule") else "Every split was gathered."

    ruled, unusable = having(RULE), having(NO_SAMPLE, NOTHING_TO_SPLIT)
    partly = sorted((o for o in ruled if o.kept < o.splits), key=lambda outcome: outcome.name.lower())
    nothing = "No operand has more than one element, so there is nothing to split. Its results were right."
    parts = [
        "# Results for each op",
        _paragraph(
            f"`python -m tests.ops` writes this page. [Supported ops]({OVERVIEW}) has the totals and the method. With "
            f"torch {torch.__version__} on a CPU, `op_db` has {len(outcomes)} entries, and the sweep made "
            f"{sum(outcome.runs for outcome in outcomes):,} runs."
        ),
        "## Right, but with no rule or with every split gathered",
        _by_reason(having(FALLBACK), how_gathered),
        "## Refused",
        _by_reason(having(REFUSED), lambda outcome: REFUSALS.get(outcome.name, "Unexplained.")),
        f"## Not counted ({len(unusable)})",
        _by_reason(unusable, lambda outcome: outcome.detail or nothing),
        *(["## Crashed or wrong", _paragraph(_names(having(CRASHED, WRONG)))] * bool(having(CRASHED, WRONG))),
        "## Right, with some splits gathered",
        "After each name, 2/3 means that 3 splits of the op's first operand were tried, and 2 gathered nothing.",
        _paragraph(", ".join(f"`{o.name}`&nbsp;{o.kept}/{o.splits}" for o in partly)),
        "## Right, with no split gathered",
        _paragraph(_names(o for o in ruled if o.kept == o.splits)),
    ]
    return "\n\n".join(parts) + "\n"


def write(outcomes, docs=DOCS):
    before, _, after = re.split(
        f"{re.escape(START)}(.*){re.escape(END)}", (docs / OVERVIEW).read_text(), flags=re.DOTALL
    )
    (docs / OVERVIEW).write_text(f"{before}{START}\n{summary(outcomes)}\n\n{END}{after}")
    (docs / RESULTS).write_text(render(outcomes))
