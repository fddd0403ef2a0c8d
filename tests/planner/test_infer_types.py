"""Inferred types split what Megatron-LM splits, and give one device's values and gradients."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardlang as sl
from shardlang.planner.abstract import abstract_plan
from shardlang.planner.infer_types import TypeInference, infer_types
from tests.architectures.building import build, loss_of
from tests.architectures.sweep import differences_of
from tests.planner import sweep

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.cpu_only("the models are built on the CPU")]

COLUMN, ROW = "<tp: S(0)>", "<tp: S(1)>"


class Block(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.one, self.two = heads, nn.LayerNorm(24), nn.LayerNorm(24)
        self.a, self.b = nn.Linear(24, 72), nn.Linear(24, 24, bias=False)
        self.c, self.d = nn.Parameter(torch.randn(24, 80) / 5), nn.Linear(40, 24, bias=False)

    def forward(self, x):
        q, k, v = self.a(self.one(x)).unflatten(-1, (3, self.heads, -1)).movedim(2, 0).transpose(2, 3)
        x = x + self.b(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        gate, up = (self.two(x) @ self.c).tensor_split(2, -1)
        return x + self.d(F.silu(gate) * up)


class Model(nn.Module):
    """Its names say nothing, its head is its embedding, and its ops `movedim`, `mT` and `tensor_split` have no rule."""

    def __init__(self, heads=4):
        super().__init__()
        self.e, self.stack = nn.Embedding(51, 24), nn.Sequential(Block(heads), Block(heads))

    def forward(self, ids):
        return F.cross_entropy((self.stack(self.e(ids)) @ self.e.weight.T).flatten(0, 1), ids.flatten())


IDS = torch.arange(16).view(2, 8) * 3


def llama(device="cpu", **sizes):
    small = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**small | sizes))


def call(model, batch):
    return model(**batch) if isinstance(batch, dict) else model(*batch)


def step(model, batch):
    (loss := loss_of(call(model, batch))).backward()
    found = {f"the gradient of {name}": x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: x.full() if isinstance(x, sl.Sharded) else x for name, x in (found | {"the loss": loss}).items()}


def assert_equals_one_device(model, batch, types, ranks=2):
    parallel = sl.parallelize(copy.deepcopy(model), types, mesh=sl.Mesh.simulated({"tp": ranks}))
    assert types and not differences_of(step(parallel, batch), step(model, batch))


def kinds(model, batch, types, ranks=2):
    return collections.Counter(c.kind for c in abstract_plan(model, batch, {"tp": ranks}, types=types).collectives)


def test_a_hand_written_model_is_split_as_megatron_would():
    """Its tied head predicts the input so well that the gradients are mostly rounding in float32."""
    model = Model().double()
    types = infer_types(model, (IDS,))
    assert types == {
        "e.weight": COLUMN,
        "stack.*.a.weight": "<tp: S(0, blocks=3)>",
        "stack.*.a.bias": "<tp: S(0, blocks=3)>",
        "stack.*.b.weight": ROW,
        "stack.*.c": "<tp: S(1, blocks=2)>",
        "stack.*.d.weight": ROW,
    }
    assert kinds(model, (IDS,), types) == {"all_reduce": 2 * 4 + 5}
    assert_equals_one_device(model, (IDS,), types)


def test_the_vocabulary_may_stay_whole():
    types = infer_types(Model(), {"ids": IDS}, vocabulary=False)
    assert "e.weight" not in types and kinds(Model(), (IDS,), types) == {"all_reduce": 2 * 4}


@pytest.mark.parametrize(
    "name, changes, weight, wanted",
    [
        ("gpt2", {}, "c_attn.weight", "<tp: S(1, blocks=3)>"),
        ("phi3", {"num_key_value_heads": 2}, "qkv_proj.weight", "<tp: S(0, blocks=(2, 1, 1))>"),
        ("gpt_neox", {}, "query_key_value.weight", COLUMN),
        ("bloom", {}, "dense_h_to_4h.weight", COLUMN),
    ],
)
def test_fused_projections_need_only_megatrons_all_reduces(name, changes, weight, wanted):
    model, batch, _ = build(name, layers=1, **changes)
    types = infer_types(model, batch := batch(2))
    assert [text for glob, text in types.items() if glob.endswith(weight)] == [wanted]
    assert kinds(model, batch, types) == {"all_reduce": 4 + 5}
    assert_equals_one_device(model, batch, types)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_the_hidden_units_of_experts_are_split(name):
    model, batch, _ = build(name, layers=1)
    inference = TypeInference(model, batch := batch(2))
    types = inference.types(size=2)
    experts = {glob.rpartition(".")[2]: text for glob, text in types.items() if ".experts." in glob}
    assert experts == {"gate_up_proj": "<tp: S(1, blocks=2)>", "down_proj": "<tp: S(2)>"}
    assert set(kinds(model, batch, types)) == {"all_reduce"}
    assert not any(".experts." in glob for glob in inference.types(size=5))
    assert_equals_one_device(model, batch, types)


def test_interleaved_gates_are_split_in_whole_pairs():
    model, batch, _ = build("gpt_oss", layers=1)
    types = infer_types(model, batch := batch(2))
    assert types["model.layers.*.mlp.experts.gate_up_proj"] == "<tp: S(2)>"
    assert set(kinds(model, batch, types)) == {"all_reduce"}
    assert_equals_one_device(model, batch, types)


def test_a_fused_projection_with_too_few_key_heads_is_split_if_its_keys_and_values_are_narrow():
    model, batch, _ = build("phi3", layers=1, num_attention_heads=8, num_key_value_heads=2)
    types = TypeInference(model, batch := batch(2)).types(size=4)
    assert types["model.layers.0.self_attn.qkv_proj.weight"] == "<tp: S(0, blocks=(4, 1, 1))>"
    assert_equals_one_device(model, batch, types, 4)
    wide = build("phi3", layers=1, num_attention_heads=4, num_key_value_heads=2).model
    assert not any("self_attn" in glob for glob in TypeInference(wide, batch).types(size=4))


@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention_is_split_by_heads(batch_first):
    model = nn.TransformerDecoderLayer(16, 4, 32, dropout=0.0, batch_first=batch_first)
    batch = torch.randn(6, 6, 16), torch.randn(6, 6, 16)
    types = infer_types(model, batch)
    assert types["self_attn.in_proj_weight"] == types["multihead_attn.in_proj_weight"] == "<tp: S(0, blocks=3)>"
    # The arguments need no gradient, which spares the first attention and the memory an all-reduce in backward.
    assert kinds(model, batch, types) == {"all_reduce": 5}
    assert_equals_one_device(model, batch, types)


@pytest.mark.parametrize("name", [*sweep.MEGATRON, "qwen3", "olmo2"])
def test_the_sweep_finds_no_more_collectives_and_a_smaller_share(name):
    result = {key: value for found in sweep.compare(name) for key, value in found.items()}
    assert result["verdict"] == sweep.MET and result["ours"][1] < 0.9 * result["whole"], result
    if name in sweep.MEGATRON:
        # Megatron-LM sums the gradient of the encoder's output in each of two decoder layers, and a plan sums it once.
        assert result["ours"][0] == result["megatron"] - sweep.MEGATRON[name].cross_attention


def test_the_sweep_does_not_pass_types_that_split_nothing(monkeypatch):
    monkeypatch.setattr(TypeInference, "types", lambda *_, **__: {})
    assert list(sweep.compare("llama"))[-1] == {"verdict": sweep.SPLITS_LESS}


def test_weights_whose_heads_the_mesh_does_not_divide_stay_whole():
    model, batch = llama(num_key_value_heads=2), {"input_ids": IDS, "labels": IDS}
    inference = TypeInference(model, batch)

    def attention(types):
        return "".join(glob.split(".")[-2][0] for glob in types if "self_attn" in glob)

    assert [attention(inference.types(size=size)) for size in (None, 2, 4, 8)] == ["qkvo", "qkvo", "qo", ""]
    with sl.Mesh.simulated({"dp": 2, "model": 4}):
        assert infer_types(model, batch, "model") == inference.types("model", 4)
        assert infer_types(model, batch) == inference.types()
    assert set(kinds(model, batch, inference.types(size=4), 4)) == {"all_reduce"}
    assert_equals_one_device(model, batch, inference.types(size=4), 4)


def test_an_odd_number_of_heads_is_split_when_the_size_is_not_known():
    types = infer_types(Model(heads=3), (IDS,))
    assert types == infer_types(Model(), (IDS,)) and kinds(Model(heads=3), (IDS,), types, 3) == {"all_reduce": 13}


def test_sequence_parallelism_turns_all_reduces_into_reduce_scatters_and_all_gathers():
    model, batch = llama(), {"input_ids": IDS, "labels": IDS}
    types = infer_types(model, batch, sequence_parallel=True)
    assert types["model.layers.*"] == "<tp: S(1)> -> <tp: S(1)>"
    plan = abstract_plan(model, batch, {"tp": 2}, types=types)
    forward = collections.Counter(c.kind for c in plan.collectives if c.phase == "forward")
    assert forward == {"reduce_scatter": 5, "all_gather": 5, "all_reduce": 3}
    assert_equals_one_device(model, batch, types)


def test_the_sequence_is_found_where_it_comes_first():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, bias=False) for _ in range(2)))
    types = infer_types(model, batch := (torch.randn(6, 2, 16),), sequence_parallel=True)
    assert types["*"] == "<tp: S(0)> -> <tp: S(0)>"
    assert_equals_one_device(model, batch, types)


def test_a_large_model_on_the_meta_device_gets_its_own_plan():
    sizes = dict(vocab_size=128256, hidden_size=8192, intermediate_size=28672, num_attention_heads=64)
    model = llama("meta", **sizes, num_key_value_heads=8)
    with sl.Mesh.abstract({"tp": 8}):
        assert infer_types(model, {"input_ids": torch.zeros(1, 8192, dtype=torch.long)}) == sl.types_from_tp_plan(model)


def test_the_module_and_the_random_state_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 8))
    batch, before, state = (torch.ones(4, 8),), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tensors, keys = [*model.parameters(), *model.buffers()], [set(vars(part)) for part in model.modules()]
    types = infer_types(model, batch)
    assert types["1.running_mean"] == types["0.weight"] == COLUMN and types["3.weight"] == ROW
    assert torch.get_rng_state().equal(state) and all(part.training for part in model.modules())
    assert all(new is old and not vars(old) for new, old in zip([*model.parameters(), *model.buffers()], tensors))
    assert all(model.state_dict()[name].equal(x) for name, x in before.items())
    assert [set(vars(part)) for part in model.modules()] == keys


def test_a_parallel_or_frozen_module_gets_the_same_types():
    types = infer_types(Model(), (IDS,))
    parallel = sl.parallelize(Model(), types, fsdp="dp", mesh=(mesh := sl.Mesh.simulated({"dp": 2, "tp": 2})))
    assert infer_types(parallel, (sl.shard(IDS, "<dp: S(0)>", mesh),)) == types
    with torch.inference_mode():
        assert infer_types(Model().requires_grad_(False), (IDS,)) == types


def test_a_pooler_and_its_classifier_stay_whole():
    config = transformers.BertConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    types = infer_types(transformers.BertForSequenceClassification(config), (IDS,), vocabulary=False)
    assert len(types) == 10 and all(glob.startswith("bert.encoder.") for glob in types)


@pytest.mark.parametrize("model", [nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Conv1d(4, 4, 3)], ids=str)
def test_a_model_with_no_pair_of_layers_has_no_types(model):
    assert infer_types(model, (torch.ones(2, 4, 8),), sequence_parallel=True) == {}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"module": F.relu}, "Only an nn.Module can be planned, but got a function"),
        ({"batch": IDS}, "batch must be a dict of forward's arguments by name, or a tuple, but is a Tensor"),
        ({"axis": "dp, tp"}, "axis must be the name of one mesh axis"),
        ({"sequence_parallel": "no"}, "sequence_parallel must be True or False"),
        ({"module": nn.LazyLinear(2)}, "weight has no shape yet"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        infer_types(**{"module": Model(), "batch": (IDS,)} | changes)


def test_a_batch_that_forward_does_not_take_gets_its_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'tokens'"):
        infer_types(Model(), {"tokens": IDS})
