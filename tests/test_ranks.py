"""The pool of ranks reports what each rank did, and survives failures."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import Call, RankError, counting


def add_rank_then_sum(x):
    x += int(os.environ["RANK"])
    dist.all_reduce(x)
    return dist.get_rank(), x.item()


def raise_on_rank_two():
    if dist.get_rank() == 2:
        raise ValueError("only here")
    dist.barrier()


def die_on_rank_one():
    if dist.get_rank() == 1:
        os._exit(7)


def call_every_collective():
    rank, x = dist.get_rank(), torch.ones(4, requires_grad=True)
    pair, _ = dist.new_subgroups(2)
    x.register_hook(lambda grad: dist.all_reduce(grad.clone(), group=pair))
    data, received = torch.full((4,), float(rank)), torch.empty(4)
    with counting() as calls:
        x.sum().backward()
        dist.all_gather([torch.empty(4) for _ in range(4)], data)
        dist.reduce_scatter(torch.empty(1), list(data.clone().chunk(4)))
        dist.all_to_all_single(torch.empty(4), data)
        ring = [
            dist.P2POp(dist.isend, data, (rank + 1) % 4),
            dist.P2POp(dist.irecv, received, (rank - 1) % 4),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        dist.broadcast(torch.ones(2), 0)
    dist.all_reduce(data)
    return calls, received[0].item()


def test_results_come_in_rank_order_and_each_rank_has_its_own_arguments(ranks):
    assert ranks.run(add_rank_then_sum, torch.tensor(1.0)) == [(rank, 10.0) for rank in range(4)]


def test_the_pool_reports_each_kind_of_failure_and_starts_again(ranks):
    with pytest.raises(RankError, match=r"(?s)rank 2:.*raise_on_rank_two.*ValueError: only here"):
        ranks.run(raise_on_rank_two)
    with pytest.raises(RankError, match=r"rank 1:\nThe process died with code 7"):
        ranks.run(die_on_rank_one)
    with pytest.raises(TimeoutError, match=r"ranks \[0, 1, 2, 3\]"):
        ranks.run(time.sleep, 60, timeout=0.2)
    assert ranks.run(dist.get_rank) == [0, 1, 2, 3]


def test_counting_sees_every_collective_inside_it_and_none_after(ranks):
    world = (0, 1, 2, 3)
    for rank, (calls, received) in enumerate(ranks.run(call_every_collective)):
        assert received == (rank - 1) % 4
        assert calls == [
            Call("all_reduce", (0, 1) if rank < 2 else (2, 3), 4),
            Call("all_gather", world, 4),
            Call("reduce_scatter", world, 4),
            Call("all_to_all", world, 4),
            Call("ppermute", world, 4),
            Call("broadcast", world, 2),
        ]
