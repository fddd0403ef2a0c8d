"""A 70B-parameter Llama on 16,384 ranks sends what the textbook says."""

import functools

import pytest

from shardlang.examples import llama
from tests.benchmarks.planning import LENGTH, TP, planner

CONFIG, DP = llama.LLAMA_70B, 2048
PARAMETERS = sum(weight.numel() for weight in llama.named(llama.init(CONFIG, device="meta")).values())


@functools.cache
def plan():
    return planner(CONFIG.layers, DP)()


def sent(axis, kind, phase):
    return sum(c.bytes for c in plan().collectives if (c.axes, c.kind, c.phase) == ((axis,), kind, phase))


def test_each_weight_is_gathered_twice_and_its_gradient_scattered_once():
    once = 2 * PARAMETERS / TP * (DP - 1) / DP
    assert sent("dp", "all_gather", "forward") == pytest.approx(once, rel=1e-3)
    assert sent("dp", "reduce_scatter", "backward") == pytest.approx(once, rel=1e-3)
    # The backward of a look-up does not read the table.
    table = 2 * CONFIG.vocab * CONFIG.width / TP * (DP - 1) / DP
    assert sent("dp", "all_gather", "backward") == sent("dp", "all_gather", "forward") - table


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter"])
def test_each_block_gathers_and_scatters_its_activations_once(kind, phase):
    blocks = 2 * CONFIG.layers + 1
    assert sent("tp", kind, phase) == blocks * 2 * LENGTH * CONFIG.width * (TP - 1) // TP


def test_all_reduces_are_a_trifle():
    reduced = sum(c.bytes for c in plan().collectives if c.kind == "all_reduce")
    assert 0 < reduced < 1e-4 * sum(c.bytes for c in plan().collectives)


def test_a_rank_never_holds_the_whole_of_its_share_of_the_weights():
    kept = planner(CONFIG.layers, DP, regather_weights=False)()
    assert kept.peak_bytes - plan().peak_bytes == pytest.approx(2 * PARAMETERS / TP, rel=0.05)
