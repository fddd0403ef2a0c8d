"""A seeded slice of the sweep outside a `shard_fn`, and proof that it notices a write that is lost."""

import random
from unittest import mock

import pytest

from shardlang.eager.views import View
from tests.ops.outside import RIGHT, sweep
from tests.ops.samples import ENTRIES
from tests.ops.sweep import REFUSED, WRONG


@pytest.mark.parametrize("name", [name for name in ENTRIES if random.Random(f"outside {name}").random() < 0.12])
def test_an_entry_is_right_or_refused(name):
    verdict, detail, _ = sweep(name, count=1, seed=1, most=2) or (RIGHT, "", 0)
    assert verdict in (RIGHT, REFUSED), detail


def test_a_write_that_does_not_reach_the_base_is_caught():
    assert sweep("narrow")[0] == sweep("diagonal")[0] == RIGHT
    with mock.patch.object(View, "write_back"):
        assert sweep("diagonal")[0] == WRONG


def test_replicas_of_a_dtype_that_pytorch_cannot_compare_are_checked_too():
    assert sweep("chalf")[0] == RIGHT
