"""Which weights share a bucket: those of one layer, whatever the size of the batch."""

import pytest
import torch

import shardlang as sl
from shardlang.examples import llama
from shardlang.planning.bucket_sizes import into_buckets, layers_of
from tests.benchmarks import buckets

MIB = 2**20


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("model.layers.31.mlp.experts.2.weight", ["model.layers.31", "model.layers.31.mlp.experts.2"]),
        ("0.weight", ["0"]),
        ("params['layers'][3]['w1']", ["params['layers'][3"]),
        ("params['h.4.fc2.weight']", ["params['h.4"]),
        ("conv1.weight", []),
    ],
)
def test_a_layer_is_an_element_of_a_list(name, layers):
    assert layers_of(name) == layers


@pytest.mark.parametrize(
    ("layers", "bucket_mb", "expected"),
    [
        pytest.param([[40, 60]] * 8, None, [[40, 60]] * 8, id="a layer is one bucket"),
        pytest.param([[40, 60]] * 2, None, [[40], [60]] * 2, id="no bucket is much of the model"),
        pytest.param([[40, 30, 30]] * 8, 64, [[40], [30, 30]] * 8, id="bucket_mb is a limit"),
        pytest.param([[6]] * 36, None, [[6], [6], [6] * 2, *[[6] * 4] * 8], id="small layers join, the first least"),
        pytest.param([[3, 4]] * 40, None, [[3], [4], *[[3, 4]] * 39], id="layers of a quarter bucket stay apart"),
        pytest.param([[4, 9, 9]] * 10, None, [[4], [9, 9], *[[4, 9, 9]] * 9], id="a small first layer is cut"),
        pytest.param([[40, 60]] * 9 + [[0.5], [90]], None, [[40, 60]] * 8 + [[40, 60, 0.5], [90]], id="a norm joins"),
        pytest.param([[1, 1024, 2]] * 9, None, [[1024], [1, 2]] * 9, id="a huge weight is alone"),
        pytest.param([[0, 0], [0]], 0, [[0]] * 3, id="0 means no buckets"),
    ],
)
def test_the_sizes_of_buckets(layers, bucket_mb, expected):
    assert into_buckets(layers, lambda size: size * MIB, bucket_mb, sum(map(sum, layers)) * MIB) == expected


def test_llama_3_8b_takes_about_three_collectives_for_each_layer():
    ids = torch.empty(8, 128, dtype=torch.long, device="meta")
    model, inputs = buckets.make_model(buckets.make_config("8B")), dict.fromkeys(["input_ids", "labels"], "<dp: S(0)>")
    sl.parallelize(model, fsdp="dp", inputs=inputs, mesh=sl.Mesh.abstract({"dp": 8}))
    assert 3 * 32 < len(sl.plan(model, input_ids=ids, labels=ids).collectives) <= 110


@pytest.mark.cpu_only("it builds its contenders on the CPU")
def test_a_step_takes_less_memory_than_fsdp2s_and_copies_less():
    config = buckets.make_config("8B")
    config.num_hidden_layers = 4
    theirs, ours = (buckets.count_step(name, config, ranks=8, length=128) for name in buckets.CONTENDERS)
    assert 0.4 * theirs.peak < ours.peak <= theirs.peak
    assert 0 < ours.copied < theirs.copied


def test_the_layers_of_a_pytree_get_a_bucket_each():
    config = llama.Config(vocab=32_000, width=4096, hidden=14_336, layers=10, heads=32, kv_heads=8)
    with sl.Mesh.abstract({"dp": 8}):
        params = sl.shard(llama.init(config, device="meta"), llama.storage_types(config))
        tokens = sl.shard(torch.empty(8, 16, dtype=torch.long, device="meta"), llama.BATCH)
        plan = sl.shard_fn(lambda params, tokens: llama.loss(params, tokens, tokens, config)).plan(params, tokens)
    assert [c.kind for c in plan.collectives].count("reduce_scatter") == config.layers + 2


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12)))

    def forward(self, x, mask):
        return self.layers(sl.reshard(x, "<dp: R>")) * sl.reshard(mask, "<dp: R>")


def in_a_module(x):
    return sl.plan(sl.parallelize(Stack(), fsdp="dp"), x, x * 2)


def in_a_function(x):
    @sl.shard_fn
    def stack(weights: "<dp: R>", x: "<dp: R>"):
        for weight in weights:
            x = x @ weight
        return x

    return stack.plan(sl.shard([torch.empty(128, 128, requires_grad=True) for _ in range(12)], "<dp: S(0)>"), x)


@pytest.mark.parametrize("planned", [in_a_module, in_a_function])
def test_buckets_do_not_depend_on_the_size_of_a_batch_that_is_gathered_too(planned):
    def buckets_at(rows):
        with sl.Mesh.simulated({"dp": 2}):
            plan = planned(sl.shard(torch.zeros(rows, 128, requires_grad=True), "<dp: S(0)>"))
        return [(c.kind, c.reason, c.bytes) for c in plan.collectives if "bucket" in c.reason]

    assert buckets_at(2) == buckets_at(8192) != []
