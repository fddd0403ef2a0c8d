"""Scans and sorts keep the splits of their other dimensions, and a cumulative sum that of its own."""

import pytest
import torch

import shardlang as sl
from tests.reference import agrees, randn
from tests.rules.moving import sent, summing

X = randn(7, 4)
TIES = (X.detach() > 0).double().requires_grad_()

ORDERS = {
    "sort": lambda x: x.sort(dim=0, stable=True).values,
    "argsort": lambda x: x.argsort(dim=0, descending=True, stable=True),
    "topk": lambda x: x.topk(3, 0).values,
    "topk_indices": lambda x: x.topk(3, 0).indices,
    "cumprod": lambda x: x.cumprod(0),
    "cummax": lambda x: x.cummax(0).values,
}


@pytest.mark.parametrize("name", ORDERS)
def test_an_ordering_keeps_the_split_of_another_dimension(name):
    assert sent(ORDERS[name], (X, "S(1)")) == ("S(1)", [])


@pytest.mark.parametrize("name", ORDERS)
def test_an_ordering_gathers_its_own_dimension_once_and_breaks_ties_as_one_device_does(name):
    placement, moved = sent(ORDERS[name], (TIES, "S(0)"))
    assert (placement, [kind for kind, _ in moved]) == ("I", ["all_gather"])


@pytest.mark.parametrize(("rows", "ways", "chunks"), [(6, 3, 3), (7, 3, 3), (9, 4, 3), (2, 4, 2)])
def test_a_cumulative_sum_sends_only_the_totals_of_its_chunks(rows, ways, chunks):
    moved = summing(chunks * 4, ways=ways)
    assert sent(lambda x: x.cumsum(0), (randn(rows, 4), "S(0)"), ways=ways) == ("S(0)", moved)


@pytest.mark.parametrize("type", ["a: S(0), b: S(0)", "b: S(0), a: S(0)", "a: S(0, blocks=2), b: P", "a: P, b: S(0)"])
def test_a_cumulative_sum_is_right_over_two_axes(type):
    agrees(lambda x: x.cumsum(0), sl.Mesh.simulated({"a": 2, "b": 3}), (randn(10, 2), type))


@pytest.mark.parametrize("function", [lambda x: x.argmax(0), lambda x: x.min(0).values], ids=["argmax", "min"])
def test_the_first_of_tied_extremes_is_found_without_gathering(function):
    assert {kind for kind, _ in sent(function, (TIES, "S(0)"))[1]} == {"all_reduce"}


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("function", [lambda x: x.amax(0), lambda x: x.max()], ids=["amax", "max"])
def test_an_extreme_has_one_devices_gradient_beside_a_value_that_is_not_finite(function, odd):
    x = X.detach().index_fill(0, torch.tensor(5), odd).requires_grad_()
    y = sl.shard(x, "a: S(0)", sl.Mesh.simulated({"a": 3}))
    function(x).sum().backward()
    sl.shard_fn(lambda y: function(y).sum())(y).backward()
    torch.testing.assert_close(y.grad.full(), x.grad, equal_nan=True)


def test_searching_keeps_the_split_of_the_values():
    edges = torch.tensor([-1.0, 0, 1], dtype=torch.float64)
    assert sent(lambda x, edges: torch.bucketize(x, edges), (X, "S(0)"), (edges, "I")) == ("S(0)", [])
