"""accelerate wraps the `forward` of a parallel model, and unwraps it again."""

import copy

import accelerate
import pytest
import torch

import shardlang as sl
from tests.modules.models import INPUTS, TENSOR_PARALLEL, batch, build, llama


@pytest.fixture
def accelerator():
    # accelerate keeps one state for the process, which an earlier test's trainer may have set.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_mixed_precision_is_traced_and_a_copy_runs_on_its_own_weights(accelerator):
    reference, model = (build(llama, torch.float32, num_hidden_layers=1) for _ in range(2))
    arguments = batch(model)
    exact = reference(**arguments).loss.item()
    sl.parallelize(model, TENSOR_PARALLEL[llama], INPUTS, "dp", sl.Mesh.simulated({"dp": 2, "tp": 2}))
    twin = copy.deepcopy(accelerator.prepare(model))
    torch.nn.init.zeros_(model.model.norm.weight)
    assert "bfloat16" in sl.plan(twin, **arguments).code
    assert twin(**arguments).loss.item() == pytest.approx(accelerator.prepare(reference)(**arguments).loss.item(), 0.01)
    unwrapped = accelerator.unwrap_model(twin, keep_fp32_wrapper=False)
    assert unwrapped(**arguments).loss.item() == pytest.approx(exact, abs=1e-5)
