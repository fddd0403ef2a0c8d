"""Python state that a trace has read, or has stored a tensor in, is never silently reused."""

import random
import types

import numpy
import pytest
import torch

import shardlang as sl

MESH = sl.Mesh.simulated({"dp": 2})


def test_an_average_that_the_function_keeps_in_an_attribute_is_refused_and_left_as_it_was():
    start = torch.ones(())
    state = types.SimpleNamespace(average=start)

    @sl.shard_fn
    def centre(x):
        state.average = 0.9 * state.average + 0.1 * x.mean()
        return x - state.average

    with pytest.raises(sl.ShardTypeError, match=r"stores a tensor in state\.average"):
        centre(sl.shard(torch.ones(4), "<dp: S(0)>", MESH))
    assert state.average is start


@pytest.mark.parametrize("kind", [list, dict])
def test_a_history_that_starts_empty_is_refused_and_left_empty(kind):
    history = kind()

    @sl.shard_fn
    def running_total(x):
        if kind is list:
            history.append(x)
            return sum(history)
        history["total"] = history.get("total", 0) + x
        return history["total"]

    with pytest.raises(sl.ShardTypeError, match="stores a tensor in history"):
        running_total(sl.shard(torch.ones(4), "<dp: S(0)>", MESH))
    assert not history


def test_a_stored_tensor_that_is_never_read_does_no_harm():
    state = types.SimpleNamespace(last=None)

    @sl.shard_fn
    def double(x):
        state.last = x
        return 2 * x

    for value in (1.0, 2.0):
        assert double(sl.shard(torch.full((2,), value), "<dp: S(0)>", MESH)).full().tolist() == [2 * value] * 2


@pytest.mark.parametrize("draw", [random.Random(0).random, random.uniform, numpy.random.default_rng(0).random])
def test_a_number_that_python_or_numpy_would_draw_only_once_is_refused(draw):
    bounds = (0, 1) if draw is random.uniform else ()
    with pytest.raises(sl.ShardTypeError, match="draws from draw"):
        sl.shard_fn(lambda x: x * draw(*bounds))(sl.shard(torch.ones(2), "<dp: S(0)>", MESH))


def test_an_instance_that_comes_to_override_the_default_of_its_class_is_traced_again():
    class Settings:
        scale = 2

        def apply(self, x):
            return self.scale * x

    settings, x = Settings(), sl.shard(torch.ones(2), "<dp: S(0)>", MESH)
    scaled = sl.shard_fn(lambda x: settings.apply(x))
    assert scaled(x).full().tolist() == [2, 2]
    settings.scale = 3
    assert scaled(x).full().tolist() == [3, 3]
