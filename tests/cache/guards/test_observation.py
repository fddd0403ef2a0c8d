"""Guards come from the functions that ran: for libraries, mappings and modules, and beside other profilers."""

import collections
import cProfile
import dataclasses
import gc
import pstats
import sys
import time
import types
import weakref

import pytest
import torch
import transformers
from torch import nn

import shardlang as sl
from shardlang.api.shard_fn import builtin

MESH = sl.Mesh.simulated({"dp": 2})
X = sl.shard(torch.ones(2), "<dp: S(0)>", MESH)
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.filterwarnings("error:.*Later calls will not notice")
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_transformers_model_is_traced_once_until_its_config_changes(family):
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(family, **SMALL, intermediate_size=16, use_cache=False)
    model, ids = auto.from_config(config).eval(), torch.randint(32, (2, 4))
    forward = sl.shard_fn(lambda ids: model(input_ids=ids, labels=ids))
    with MESH:
        forward(ids)
        # The first trace of a process fills the library's own caches.
        forward(ids)
        traces = forward._traces
        for _ in range(3):
            torch.testing.assert_close(forward(ids).loss.full(), model(input_ids=ids, labels=ids).loss)
        assert forward._traces == traces <= 2
        config.output_hidden_states = True
        assert len(forward(ids).hidden_states) == 2


def test_a_library_costs_the_same_guards_whatever_its_size_and_folder():
    def guards(folder, unused):
        source = "def scale(x): return x * 2\n" + "".join(f"def f{i}(): return f{i - 1}()\n" for i in range(1, unused))
        library = types.ModuleType("library")
        library.__file__ = f"{folder}/library.py"
        exec(compile(source, library.__file__, "exec"), vars(library))
        fn = sl.shard_fn(lambda x: library.scale(x) if len(x) else library.f9())
        fn(X)
        return sorted(guard.name for guard in fn._latest.guards.guards)

    assert guards(torch.__path__[0].removesuffix("torch"), 10) == guards("elsewhere", 2000)


def test_shardlangs_own_functions_are_not_observed():
    fn = builtin(lambda x: (x * 2, sys.getprofile() is None))
    assert fn(X)[1] and fn._latest.guards is None


@pytest.mark.filterwarnings("error:.*Later calls will not notice")
def test_what_the_garbage_collector_calls_is_not_the_functions():
    collections_so_far = [0]

    def callback(phase, info):
        collections_so_far[0] += time.perf_counter() > 0

    fn = sl.shard_fn(lambda x: (gc.collect(0), x * 2)[1])
    gc.callbacks.append(callback)
    try:
        for _ in range(3):
            torch.testing.assert_close(fn(X).full(), torch.full((2,), 2.0))
            gc.collect(0)
    finally:
        gc.callbacks.remove(callback)
    assert fn._traces == 1 and collections_so_far[0] >= 8


@pytest.mark.filterwarnings("error:.*Later calls will not notice")
def test_a_distribution_does_not_lead_through_all_of_pytorch():
    def log_prob(x):
        return torch.distributions.Normal(x, 2.0, validate_args=False).log_prob(x * 3)

    torch.testing.assert_close(sl.shard_fn(log_prob)(X).full(), log_prob(X.full()))


class AttributeDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class Frozen(collections.abc.Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize(
    "kind",
    [
        transformers.BatchEncoding,
        collections.UserDict,
        collections.ChainMap,
        types.MappingProxyType,
        AttributeDict,
        Frozen,
    ],
)
def test_a_mapping_among_the_arguments_is_typed_and_its_tensors_are_inputs(kind):
    fn = sl.shard_fn(lambda batch: (batch["x"] * 2, isinstance(batch, kind)), in_types=("<dp: S(0)>",))
    with MESH:
        for value in (1.0, 2.0):
            batch = kind({"x": (x := torch.full((2,), value))})
            doubled, keeps_class = fn(batch)
            assert doubled.full().tolist() == [2 * value] * 2 and doubled.shards[0].shape == (1,)
            assert keeps_class and batch["x"] is x
    assert fn._traces == 1


@pytest.mark.parametrize("wrap", [lambda k: [k], lambda k: {0: k}], ids=["keyed", "not keyed"])
@pytest.mark.parametrize("kind", [collections.UserDict, dataclasses.make_dataclass("Batch", ["x"])])
def test_an_attribute_beside_the_items_of_an_argument_is_never_stale(kind, wrap):
    fn = sl.shard_fn(lambda batch, x: x * batch.scales[0])
    for scale in (2, 3):
        batch = kind(x=X)
        batch.scales = wrap(scale)
        assert fn(batch, X).full().tolist() == [scale] * 2


def test_an_entry_beside_a_stored_tensor_is_still_guarded():
    state = {"scale": 2}

    @sl.shard_fn
    def scaled(x):
        state["last"] = x
        return x * state["scale"]

    scaled(X)
    state["scale"] = 3
    assert scaled(X).full().tolist() == [3, 3]


def test_guards_do_not_keep_a_modules_unused_parameters_alive():
    module = nn.ModuleList([nn.ReLU(), nn.Linear(2, 2)])
    fn, weight = sl.shard_fn(lambda x: module[0](x)), weakref.ref(module[1].weight)
    fn(X)
    module[1].weight = None
    gc.collect()
    assert weight() is None


def scale_of(settings):
    return settings.scale


def follows_a_change():
    settings = types.SimpleNamespace(scale=2)
    fn = sl.shard_fn(lambda x: x.relu() * scale_of(settings))
    first = [fn(X).full()[0].item() for _ in range(2)]
    settings.scale = 3
    return (first, fn(X).full()[0].item(), fn._traces) == ([2, 2], 3, 2)


def test_a_profile_function_hears_the_traced_calls_and_stays_installed():
    heard = set()

    def profiler(frame, event, argument):
        heard.add(frame.f_code.co_name)

    sys.setprofile(profiler)
    try:
        assert follows_a_change() and sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert {"scale_of", "__torch_dispatch__"} <= heard


def test_a_profiler_written_in_c_keeps_running():
    debugger = sys.gettrace()
    with cProfile.Profile() as profile:
        assert follows_a_change()
    assert pstats.Stats(profile).get_stats_profile().func_profiles["scale_of"].ncalls == "2"
    assert sys.gettrace() is debugger


def test_a_trace_that_removed_the_hook_is_not_reused():
    settings = types.SimpleNamespace(scale=2)
    fn = sl.shard_fn(lambda x: sys.setprofile(None) or x * scale_of(settings))
    fn(X)
    settings.scale = 3
    assert fn(X).full().tolist() == [3, 3]
