"""Runs a test's body on real ranks, and gives it DeviceMeshes and DTensors."""

import contextlib
import functools
import importlib
import inspect

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

import shardlang as sl
from tests import reference
from tests.ranks import counting


def _run(module, name, arguments):
    getattr(importlib.import_module(module), name).body(**arguments)


def on_ranks(body, pool="ranks"):
    """A test whose body runs in each process of the fixture `pool`."""

    def test(request, **arguments):
        request.getfixturevalue(pool).run(_run, body.__module__, body.__name__, arguments, timeout=300)

    request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([request, *inspect.signature(body).parameters.values()])
    test.__name__, test.body = body.__name__, body
    return pytest.mark.real_ranks(test)


on_eight_ranks = functools.partial(on_ranks, pool="eight_ranks")


@functools.cache
def grid(order=None, **sizes):
    """A DeviceMesh on the default device, made once. `order` lists its ranks row-major."""
    ranks = torch.tensor(order or range(torch.distributed.get_world_size()), device="cpu")
    return DeviceMesh(torch.get_default_device().type, ranks.view(*sizes.values()), mesh_dim_names=tuple(sizes))


def randn(*shape, seed=0):
    return reference.randn(*shape, seed=seed).detach()


def spread(whole, device_mesh, *placements, grad=False):
    """DTensor's own shards of a tensor that every rank has."""
    return distribute_tensor(whole.clone(), device_mesh, placements, src_data_rank=None).requires_grad_(grad)


def same(actual, expected):
    """Asserts that the whole of a value of any kind is `expected`."""
    if isinstance(actual, DTensor):
        actual = actual.full_tensor()
    torch.testing.assert_close(
        actual.full() if isinstance(actual, sl.Sharded) else actual, expected, rtol=1e-10, atol=1e-10
    )


@contextlib.contextmanager
def silent():
    """Asserts that nothing inside communicates."""
    with counting() as calls:
        yield
    assert calls == [], calls


@contextlib.contextmanager
def refused(cause):
    """Asserts a refusal that names its cause and the test's line, before anything communicates."""
    with silent(), pytest.raises(sl.ShardTypeError, match=cause) as caught:
        yield
    assert "  test_" in str(caught.value), caught.value
