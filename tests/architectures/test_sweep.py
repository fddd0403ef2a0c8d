"""A slice of the sweep, and that the sweep notices what it is for."""

import os

import pytest
import torch

import shardlang as sl
from tests.architectures import report, sweep
from tests.architectures.building import build, loss_of
from tests.architectures.isolation import reports_of

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.cpu_only("the sweep builds its models on the CPU")]


def result_of(name, sizes=sweep.SIZES[:1], scaling=True):
    return {key: value for found in sweep.sweep(name, sizes, scaling) for key, value in found.items()}


@pytest.mark.parametrize("name", ["bloom", "swin"])
def test_a_model_is_right_and_a_rank_does_not_grow_with_the_mesh(name):
    result = result_of(name)
    assert (result["verdict"], result["scaling"]) == (sweep.RIGHT, sweep.FLAT), result


def test_a_model_with_its_own_plan_is_right_at_every_length():
    result = result_of("qwen3", sweep.SIZES, scaling=False)
    assert result["verdict"] == sweep.RIGHT and result["plan"], result


def test_ranks_agree_on_a_loss_over_rows_that_two_masks_select():
    result = result_of("qwen2_audio", scaling=False)
    assert result["verdict"] == sweep.RIGHT, result


def test_a_small_error_in_the_gradients_is_wrong(monkeypatch):
    def faulty(output):
        loss = loss_of(output)
        return loss + 1e-3 * (loss - loss.detach()) * isinstance(output.logits, sl.Sharded)

    monkeypatch.setattr(sweep, "loss_of", faulty)
    result = result_of("gpt2", scaling=False)
    assert result["verdict"] == sweep.WRONG and "gradient" in result["detail"] and report.fails(result)


def test_a_model_that_gathers_its_batch_grows():
    model, batch, _ = build("gpt2", layers=1)
    model.lm_head.register_forward_pre_hook(lambda _, args: (sl.reshard(args[0], "<dp: I>"),))
    assert sweep.scaling_of(model, batch(sweep.ROWS_A_RANK))["scaling"] == sweep.GROWS


def test_a_nan_or_a_missing_gradient_differs():
    wanted = {"the loss": torch.tensor(1.0), "the gradient of w": torch.ones(3)}
    assert not sweep.differences_of(wanted, wanted)
    for gradient in (torch.full((3,), torch.nan), torch.zeros(())):
        assert sweep.differences_of(wanted | {"the gradient of w": gradient}, wanted)


def test_a_process_that_dies_keeps_its_last_verdict():
    def dying():
        yield {"verdict": sweep.CRASHED}
        os._exit(3)

    result = reports_of(dying)
    assert (result["verdict"], result["exit"]) == (sweep.CRASHED, 3)


def test_the_page_counts_only_what_was_built(tmp_path):
    built = {"built": True, "left out": "", "verdict": sweep.RIGHT}
    refused = built | {"verdict": sweep.REFUSED, "detail": "batch 1: ShardTypeError: It cannot. Try this."}
    page = tmp_path / "models.md"
    page.write_text(f"Method.\n{report.START}\nold")
    report.write({"a": built, "b": refused, "c": {"built": False, "why not": "ImportError: timm"}}, page)
    text = page.read_text()
    assert text.startswith("Method.") and "old" not in text
    assert "Built: 2 of 3" in text and "| right | 1 | 50.0% |" in text and "| `b` | batch 1: It cannot |" in text
