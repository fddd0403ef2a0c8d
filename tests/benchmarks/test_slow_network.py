"""The model of a link charges what it says, and the contenders on it are right. Nothing here depends on a time."""

import attrs
import pytest
import torch
import torch.distributed as dist

from tests.benchmarks import harness, peers, slow_network
from tests.benchmarks.link import Link
from tests.benchmarks.work import check


def test_collectives_queue_on_the_link_and_only_a_wait_takes_time():
    piece, whole = torch.zeros(25), torch.zeros(100)
    with harness.fake_ranks(4), Link("cpu", rate=0.01, latency=1000).installed() as link:
        peers.all_gather(whole, piece, async_op=True)
        work = peers.reduce_scatter(piece, whole, async_op=True)
        assert link.waits == []
        work.wait()
        dist.all_reduce(whole)
    assert (link.calls, link.sent) == (3, 300 + 300 + 600)
    assert link.waits == pytest.approx([62_000, 61_000], rel=1e-3)


def check_row(name):
    check(*slow_network.contenders("cpu", attrs.evolve(slow_network.ROWS[name], width=64, layers=2, length=16)))


@pytest.mark.parametrize("name", slow_network.ROWS)
@pytest.mark.cpu_only("it builds its contenders on the CPU")
def test_the_contenders_equal_one_device(ranks, name):
    ranks.run(check_row, name)
