"""The plan's estimate of peak memory is what a step takes, and gathering again lowers it."""

import functools

import pytest

import shardlang as sl
from tests.benchmarks import harness
from tests.benchmarks.work import make_work, sharded_loss, training_step
from tests.memory import peak_memory

CASES = {
    "tensor parallel": ("tp", False, False, {}),
    "sequence parallel": ("tp", True, False, {}),
    "activations gathered again": ("tp", True, False, {"regather_activations": True}),
    "in chunks": ("tp", False, False, {"overlap_chunks": 4}),
    "in chunks, gathered again": ("tp", True, False, {"overlap_chunks": 2, "regather_activations": True}),
    "data parallel": ("dp", False, False, {}),
    "fully sharded": ("dp", False, True, {}),
    "weights kept": ("dp", False, True, {"regather_weights": False}),
}


@functools.cache
def measured_and_estimated(case):
    axis, sequence_parallel, fsdp, options = CASES[case]
    with harness.fake_ranks(2):
        work = make_work(64, "cpu", batch=8, sequence_parallel=sequence_parallel)
        loss, args = sharded_loss(work, sl.Mesh.distributed({axis: 2}), fsdp, **options)
        step = training_step(lambda: loss(*args), sl.local_tensors(args[0]))
        return peak_memory(step), loss.plan(*args).peak_bytes


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_within_a_tenth_of_what_a_step_holds(case):
    measured, estimated = measured_and_estimated(case)
    assert estimated == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("freed", "kept"), [("fully sharded", "weights kept"), ("activations gathered again", "sequence parallel")]
)
def test_gathering_again_lowers_the_peak(freed, kept):
    assert all(a < 0.97 * b for a, b in zip(measured_and_estimated(freed), measured_and_estimated(kept)))
