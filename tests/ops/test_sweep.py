"""A seeded slice of the sweep, and proof that the sweep notices what it claims to."""

import random
import re

import pytest
import torch

from shardlang.rules import table
from shardlang.rules.batches import along
from shardlang.rules.factoring import Factoring
from shardlang.rules.reductions import reduction
from shardlang.tracing.inference.sharding_propagation import forget
from tests.ops import report
from tests.ops.__main__ import main
from tests.ops.samples import ENTRIES
from tests.ops.sweep import CRASHED, FALLBACK, NO_SAMPLE, NOTHING_TO_SPLIT, REFUSED, RULE, WRONG, Outcome, sweep

aten = torch.ops.aten
SLICE = [name for name in ENTRIES if random.Random(name).random() < 0.25]
OVERVIEW, RESULTS = ((report.DOCS / page).read_text() for page in (report.OVERVIEW, report.RESULTS))
RULED = set(re.findall(r"`([^`]+)`", RESULTS.split("## Right, with some splits gathered")[1]))


@pytest.mark.parametrize("name", SLICE)
def test_an_entry_is_right_or_refused_for_a_known_reason(name):
    outcome = sweep(name, count=2, seed=1, most=4)
    assert not report.fails(outcome), outcome.detail
    assert name not in RULED or not outcome.detail.startswith("No rule"), outcome.detail


def test_the_published_results_meet_the_targets():
    shares = {label: float(share) for label, share in re.findall(r"\| (.+?) \| \d+ \| ([\d.]+)% \|", OVERVIEW)}
    assert shares["**right, in all**"] >= 95 and shares["right, and some splits gather nothing"] >= 80
    assert "Crashed or wrong" not in RESULTS and "Unexplained" not in RESULTS


def _without_gradient(a):
    return (a.self.detach().exp() - (-a.self.detach()).exp()) / 2 + 0 * a.self


def _always_whole(call):
    return Factoring({}, [[None] * call.out.ndim])


FAULTS = {
    "a scan of each chunk alone": ("cumprod", table.RULES, aten.cumprod, lambda call: along(call, []), WRONG),
    "a mean of means": ("mean", table.RULES, aten.mean, reduction, WRONG),
    "a sine of each term": ("sin", table.RULES, aten.sin, lambda call: along(call, [], linear=[call.x]), WRONG),
    "a lost gradient": ("sinh", table.EXPANSIONS, aten.sinh, _without_gradient, WRONG),
    "a rule that raises": ("sin", table.RULES, aten.sin, lambda call: call.operands[5], CRASHED),
    "a rule that always gathers": ("sin", table.RULES, aten.sin, _always_whole, FALLBACK),
    "no rule": ("cummax", table.RULES, aten.cummax, lambda call: None, FALLBACK),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_sweep_notices_a_planted_fault(fault, monkeypatch, request):
    name, rules, op, broken, verdict = FAULTS[fault]
    assert sweep(name, count=1).verdict == RULE
    request.addfinalizer(forget)
    forget()
    monkeypatch.setitem(rules, op, broken)
    assert sweep(name, count=1).verdict == verdict


@pytest.mark.parametrize(
    ("name", "verdict"), [("as_strided", REFUSED), ("eye", NOTHING_TO_SPLIT), ("to_sparse", NO_SAMPLE)]
)
def test_an_entry_that_cannot_be_split_is_not_counted_as_right(name, verdict):
    assert sweep(name, count=2).verdict == verdict


def test_the_report_leads_with_the_splits_that_gather_nothing_and_keeps_the_prose(tmp_path):
    (tmp_path / report.OVERVIEW).write_text(f"prose\n{report.START}stale\n{report.END}more prose")
    verdicts = {"add": RULE, "put": FALLBACK, "as_strided": REFUSED, "sin": WRONG, "eye": NOTHING_TO_SPLIT}
    report.write([Outcome(name, verdict, "", 5, 4, 1) for name, verdict in verdicts.items()], tmp_path)
    overview, results = ((tmp_path / page).read_text() for page in (report.OVERVIEW, report.RESULTS))
    assert overview.startswith(
        f"prose\n{report.START}\n**25.0% of the splits tried gather nothing.** The share is of the 20"
    )
    assert overview.endswith(f"{report.END}more prose") and "stale" not in overview
    assert "| **right, in all** | 2 | 50.0% |" in overview and "| silently wrong | 1 | 25.0% |" in overview
    assert all(f"`{name}`" in results and f"`{name}`" not in overview for name in verdicts)


def test_the_command_reports_on_the_named_entries_without_touching_the_pages(capsys):
    assert main(["cumm*", "--samples", "1"]) == 0
    assert "| right, and some splits gather nothing | 2 | 100.0% |" in capsys.readouterr().out
    assert [(report.DOCS / page).read_text() for page in (report.OVERVIEW, report.RESULTS)] == [OVERVIEW, RESULTS]
    with pytest.raises(SystemExit):
        main(["no_such_op"])


BFLOAT16 = ["addmv", "sum", "softmax", "var_mean", "log1p", "nn.functional.layer_norm", "nn.functional.cross_entropy"]


@pytest.mark.parametrize("name", BFLOAT16)
def test_an_entry_in_bfloat16_has_only_the_error_that_rounding_explains(name):
    outcome = sweep(name, count=2, dtypes=[torch.bfloat16], most=6)
    assert not report.fails(outcome), outcome.detail


def _sum_too_large(a):
    return a.self.nansum(a.dim if hasattr(a, "dim") else None, getattr(a, "keepdim", False)) * 1.125


@pytest.mark.parametrize(
    ("name", "op", "broken"),
    [("neg", aten.neg, lambda a: 16 - (a.self + 16)), ("sum", aten.sum, _sum_too_large)],
    ids=["digits lost in bfloat16 only", "an error beside terms added in bfloat16"],
)
def test_the_bfloat16_sweep_notices_a_planted_fault(name, op, broken, monkeypatch, request):
    def when_split(a):
        return broken(a) if any(a.self.sharding.splits) else NotImplemented

    request.addfinalizer(forget)
    forget()
    monkeypatch.setitem(table.EXPANSIONS, op, when_split)
    assert "more than rounding explains" in sweep(name, count=1, dtypes=[torch.bfloat16]).detail
    assert name == "sum" or sweep(name, count=1).verdict == RULE
