"""Routed experts are simulated at an even load."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.memory import peak_memory
from tests.simulation.test_step import only

TOKENS, WIDTH, EXPERTS = 1024, 32, 8


def experts(rows, counts, up, down):
    gate, value = sl.grouped_matmul(rows, counts, up).chunk(2, -1)
    return sl.grouped_matmul(F.silu(gate) * value, counts, down)


def layer(x, choices, gates, up, down):
    return x + sl.route(experts, x, choices, up, down, gates=gates)


def loss_and_arguments(mesh, hidden=64, checkpointed=False, **options):
    @sl.shard_fn(**options)
    def loss(x, *others) -> "<ep: P>":
        for _ in range(2):
            x = checkpoint(layer, x, *others, use_reentrant=False) if checkpointed else layer(x, *others)
        return x.sum()

    shapes = (TOKENS, WIDTH), (TOKENS, 2), (EXPERTS, WIDTH, 2 * hidden), (EXPERTS, hidden, WIDTH)
    x, gates, up, down = (torch.ones(shape, requires_grad=True) for shape in shapes)
    choices = torch.arange(2 * TOKENS).view(TOKENS, 2) % EXPERTS
    return loss, sl.shard([x, choices, gates, up, down], "<ep: S(0)>", mesh=mesh)


@pytest.mark.parametrize("options", [{}, {"checkpointed": True}, {"checkpointed": True, "compile": True}])
def test_the_experts_wait_for_the_plans_all_to_alls(options):
    loss, args = loss_and_arguments(sl.Mesh.abstract({"ep": 4}), **options)
    plan = loss.plan(*args)
    found = plan.simulate(only(flops=1e9, node_bandwidth=1e7), None)
    sent = [span.end - span.start for span in found.timeline.lanes["node link"]]
    assert sent == pytest.approx([c.bytes / 1e7 for c in plan.collectives]) and len(sent) >= 10
    assert (found.time.compute, found.time.communication) == pytest.approx((plan.flops / 1e9, sum(sent)))
    assert [note for note in found.notes if "even load" in note] == list(found.notes) != []


def measured_and_simulated(hidden, checkpointed):
    loss, args = loss_and_arguments(sl.Mesh.distributed({"ep": 4}), hidden, checkpointed)

    def step():
        loss(*args).backward()
        for each in args:
            each.grad = None

    return peak_memory(step), loss.plan(*args).peak_bytes


@pytest.mark.parametrize(("hidden", "checkpointed"), [(16, False), (128, False), (64, True)])
def test_the_simulated_peak_is_within_a_tenth_of_a_real_steps(ranks, hidden, checkpointed):
    # Gloo's threads may hold a buffer a little longer on some ranks.
    measured, simulated = min(ranks.run(measured_and_simulated, hidden, checkpointed))
    assert simulated == pytest.approx(measured, rel=0.1)
