"""The stand-in enforces the rules that docs/testing.md says it does."""

import sys
import threading

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.skipif("tests.cuda.stand_in.installed" not in sys.modules, reason="needs --stand-in")
ON_CUDA = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_an_op_rejects_tensors_on_two_devices(other):
    x = torch.ones(2, device="cuda")
    assert (x + torch.tensor(1.0)).tolist() == (x + torch.ones(2, device=other).to(x.device)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, device=other)


def test_backward_runs_on_a_thread_of_its_own():
    x, threads = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * 2).sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_each_gpu_has_its_own_generator_which_capture_does_not_let_one_seed():
    with torch.random.fork_rng([0, 1]):
        torch.manual_seed(0)
        first, second, other_gpu, cpu = (torch.rand(4, device=d).tolist() for d in ("cuda", "cuda", "cuda:1", "cpu"))
        assert first == other_gpu == cpu != second
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="during CUDA graph capture"):
            torch.cuda.manual_seed(1)


def break_each_rule():
    x = torch.ones(2, 2, device="cuda")
    for tensor, message in [(x.cpu(), "device type cpu"), (x.T, "contiguous"), (x.short(), "int16")]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            dist.all_reduce(tensor)
    work = dist.all_reduce(x, async_op=True)
    assert x.isnan().all()
    work.wait()
    work = dist.all_to_all_single(torch.empty_like(x), x, async_op=True)
    x += 1
    with pytest.raises(RuntimeError, match="while a collective was using it"):
        work.wait()
    return x.tolist()


@ON_CUDA
def test_nccls_rules_are_enforced(pair):
    assert pair.run(break_each_rule) == [[[3, 3], [3, 3]]] * 2
