"""Calls from several threads, and plain PyTorch beside a trace."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.reference import randn

WAIT = 60


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def work(x):
    return checkpoint(lambda x: Reversed.apply(x).softmax(0) * x, x, use_reentrant=False).sum()


def test_threads_that_trace_at_the_same_time_each_get_their_own_result():
    barrier = threading.Barrier(4, timeout=WAIT)

    @sl.shard_fn
    def fn(x: "<tp: S(0)>"):
        barrier.wait()
        return work(x)

    def call(rows):
        x = randn(rows, 3)
        with sl.Mesh.simulated({"tp": 2 + rows % 2}):
            result = fn(x).full()
        torch.testing.assert_close(*([y, *torch.autograd.grad(y, x)] for y in (result, work(x))))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, [3, 4, 5, 6]))
    assert "apply" not in vars(torch.autograd.Function.__mro__[1])


def test_plain_pytorch_is_untouched_while_another_thread_traces():
    def plain():
        torch.manual_seed(random.randrange(5))
        x = randn(4, 3)
        return torch.autograd.grad(work(x), x)[0]

    seen = []
    with ThreadPoolExecutor(1) as pool, sl.Mesh.simulated({"tp": 2}):
        sl.shard_fn(lambda x: seen.append(pool.submit(plain).result(WAIT)) or x * 2)(torch.ones(2))
    torch.testing.assert_close(seen, [plain()])


def test_threads_share_one_cached_function_and_keep_their_meshs_streams():
    fn = sl.shard_fn(lambda x: F.dropout(x), in_types=("<dp: S(0)>",))

    def draws(seed):
        with sl.Mesh.simulated({"dp": 2, "tp": 2}) as mesh:
            mesh.manual_seed(seed)
            return [torch.cat(fn(torch.ones(64)).shards) for _ in range(30)]

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(draws, range(4))), [draws(seed) for seed in range(4)])


def test_a_tracer_is_refused_on_a_thread_that_the_function_starts():
    with ThreadPoolExecutor(1) as pool, sl.Mesh.simulated({"tp": 2}), pytest.raises(sl.ShardTypeError, match="thread"):
        sl.shard_fn(lambda x: pool.submit(torch.sin, x).result(WAIT))(torch.ones(2))


def test_torch_compile_still_compiles_on_another_thread_during_a_trace():
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(threading.get_ident()) or graph(*args)

    @torch.compile(backend=backend, fullgraph=True)
    def compiled(x):
        return x * 2 if torch.compiler.is_compiling() else x + x

    def beside():
        with torch.compiler.set_stance("force_eager"):
            compiled(torch.ones(2))
        compiled(torch.ones(2))
        return threading.get_ident()

    def fn(x):
        others.append(pool.submit(beside).result(WAIT))
        return compiled(x)

    others = []
    with ThreadPoolExecutor(1) as pool, sl.Mesh.simulated({"tp": 2}):
        assert sl.shard_fn(fn)(torch.ones(2)).full().tolist() == [2, 2]
    assert runs == others[:1]
    compiled(torch.ones(2))
    assert runs[1:] == [threading.get_ident()]
