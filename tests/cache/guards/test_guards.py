"""Python state that a trace has read, or has stored a tensor in, is never silently reused."""

import collections
import dataclasses
import itertools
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


def by_variable():
    step = 0

    def scaled(x):
        nonlocal step
        step += 1
        return x * step

    return scaled


def by_attribute():
    state = types.SimpleNamespace(step=0)

    def late(x):
        state.step += 1
        return x * 2 if state.step > 2 else x

    return late


def by_item():
    state = {"odd": False}

    def alternating(x):
        state["odd"] = not state["odd"]
        return -x if state["odd"] else x

    return alternating


def by_new_attribute():
    state = types.SimpleNamespace()

    def scaled(x):
        state.step = getattr(state, "step", 0) + 1
        return x * state.step

    return scaled


def by_popping():
    scales = collections.deque(range(9))
    return lambda x: x * scales.popleft()


def by_default():
    def step(steps=[]):  # noqa: B006
        steps.append(None)
        return len(steps)

    return lambda x: x * step()


def by_own_attribute():
    def scaled(x):
        scaled.step += 1
        return x * scaled.step

    scaled.step = 0
    return scaled


@pytest.mark.parametrize(
    "make", [by_variable, by_attribute, by_item, by_new_attribute, by_popping, by_default, by_own_attribute]
)
def test_state_that_the_function_advances_and_reads_advances_once_in_each_call_and_never_in_a_plan(make):
    fn, plain = sl.shard_fn(make()), make()
    pieces = [torch.ones(1), torch.ones(2)]
    ragged = sl.from_local(pieces, "<dp: V>", MESH)
    for _ in range(4):
        fn.plan(ragged)
        torch.testing.assert_close(torch.cat(fn(ragged).shards), plain(torch.cat(pieces)))


def test_state_that_the_function_only_records_in_causes_no_new_trace():
    count, log, counts, state = 0, [], {"calls": 0}, types.SimpleNamespace(calls=0)

    @sl.shard_fn
    def double(x):
        nonlocal count
        count += 1
        state.calls = state.calls + 1
        counts["calls"] += 1
        counts["shape"] = [*x.shape]
        log.append(len(x))
        return x * 2

    with MESH:
        for _ in range(3):
            double(torch.ones(2))
    assert (count, log, counts["calls"], state.calls) == (1, [2], 1, 1)


def test_a_change_to_a_slot_a_deque_an_array_or_an_attribute_read_by_name_is_seen():
    slotted = dataclasses.make_dataclass("Slotted", ["scale"], slots=True)(1)
    recent, array, config = collections.deque([1]), numpy.ones(1), types.SimpleNamespace(gain=1)

    @sl.shard_fn
    def scaled(x, name):
        return x * slotted.scale * recent[-1] * float(array[0]) * getattr(config, name) * getattr(config, "extra", 1)

    changes = [
        lambda: setattr(slotted, "scale", 2),
        lambda: recent.append(2),
        lambda: array.fill(2),
        lambda: setattr(config, "gain", 2),
        lambda: setattr(config, "extra", 2),
    ]
    with MESH:
        assert scaled(torch.ones(()), "gain").item() == 1
        for done, change in enumerate(changes, 1):
            change()
            assert scaled(torch.ones(()), "gain").item() == 2**done


def test_taking_from_an_iterator_outside_the_function_is_refused():
    state = types.SimpleNamespace(steps=itertools.count())
    with MESH, pytest.raises(sl.ShardTypeError, match=r"next\(state.steps\)"):
        sl.shard_fn(lambda x: x * next(state.steps))(torch.ones(2))


@pytest.mark.parametrize(
    "seed", [lambda mesh: torch.default_generator.manual_seed(0), lambda mesh: mesh.manual_seed(0)]
)
def test_seeding_inside_a_function_that_draws_is_refused(seed):
    @sl.shard_fn
    def noisy(x):
        seed(mesh)
        return torch.rand_like(x)

    with sl.Mesh.simulated({"dp": 2}) as mesh, pytest.raises(sl.ShardTypeError, match="seeds a generator"):
        noisy(torch.ones(2))


def test_a_function_can_tell_that_one_tensor_was_passed_twice():
    @sl.shard_fn
    def combine(a: "<dp: S(0)>", b: "<dp: S(0)>"):
        return a * b if a is b else a + b

    x, y = torch.full((3,), 3.0, requires_grad=True), torch.ones(3)
    with MESH:
        assert [combine(x, other).full()[0].item() for other in (x, y, x)] == [9, 4, 9]
        combine(x, x).full().sum().backward()
    assert x.grad.tolist() == [6, 6, 6]


def test_a_size_stays_a_size_on_the_way_in_and_out():
    fn = sl.shard_fn(lambda x, size: (x * size.numel(), x.shape))
    with MESH:
        results = [fn(torch.ones(1), torch.Size(size)) for size in ([2, 3], [2, 4])]
    assert [(scaled.item(), shape.numel()) for scaled, shape in results] == [(6, 1), (8, 1)]


@pytest.mark.parametrize("nested", [False, True])
def test_a_change_to_a_container_argument_is_refused_since_the_caller_would_not_see_it(nested):
    @sl.shard_fn
    def layer(x, extras):
        extras["losses"].append(x.sum())
        return x * 2

    def model(x):
        extras = {"losses": []}
        return layer(x, extras) + sum(extras["losses"])

    with MESH, pytest.raises(sl.ShardTypeError, match=r"layer\(\) changes a list in its argument extras"):
        (sl.shard_fn(model) if nested else model)(torch.ones(2))


def test_a_container_argument_may_be_changed_and_returned():
    @sl.shard_fn
    def step(weights):
        weights["w"] = weights["w"] - 1
        return weights

    with MESH:
        assert step({"w": torch.tensor(3.0)})["w"].item() == 2
