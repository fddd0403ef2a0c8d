"""A sharded module behaves as the module does."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.modules.models import (
    INPUTS,
    MLP,
    TENSOR_PARALLEL,
    agrees,
    assert_same_gradients,
    batch,
    bert,
    build,
    checkpointed,
    gpt2,
    llama,
    mlp,
)
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def sharded_llama(model, **options):
    return sl.shard_module(model, TENSOR_PARALLEL[llama], INPUTS, "dp", MESH, **options)


def test_a_tied_weight_is_one_parameter_with_one_summed_gradient():
    model = build(llama)
    sharded = sharded_llama(model)
    assert sharded.get_parameter("lm_head.weight") is sharded.params["model.embed_tokens.weight"]
    assert len(list(sharded.parameters())) == MESH.size * len(list(model.parameters()))
    for module in (model, sharded):
        module(**batch(model)).loss.backward()
    assert_same_gradients(sharded, model, 2e-6)
    whole = sharded.full_state_dict()
    assert whole["lm_head.weight"] is whole["model.embed_tokens.weight"]


def test_a_checkpoint_around_weights_from_functional_call_gives_them_their_gradients():
    block = build(mlp)
    weights = {name: randn(*p.shape, seed=3) for name, p in block.named_parameters()}
    x = randn(4, 6)

    def loss(weights, x):
        for _ in range(2):
            x = checkpoint(torch.func.functional_call, block, weights, (x,), use_reentrant=False)
        return x.square().mean()

    placed = sl.shard(weights, {"0.weight": "<tp: S(0)>", "0.bias": "<tp: S(0)>", "2.weight": "<tp: S(1)>"}, MESH)
    sl.shard_fn(loss)(placed, sl.shard(x, "<dp: S(0)>", MESH)).backward()
    loss(weights, x).backward()
    torch.testing.assert_close([w.grad.full() for w in placed.values()], [w.grad for w in weights.values()])
    assert all(parameter.grad is None for parameter in block.parameters())


class Checkpointing(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = mlp()

    def forward(self, x):
        return checkpoint(self.block, checkpoint(self.block, x, use_reentrant=False), use_reentrant=False)


def test_a_checkpoint_inside_a_module_gives_the_sharded_weights_their_gradients_and_the_original_none():
    model = build(Checkpointing)
    reference, x = copy.deepcopy(model), randn(4, 6)
    sharded = sl.shard_module(model, {f"block.{name}": type for name, type in MLP.items()}, fsdp="dp", mesh=MESH)
    sharded(x).full().square().sum().backward()
    reference(x).square().sum().backward()
    assert_same_gradients(sharded, reference, 1e-10)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_frozen_then_trainable_weights_are_each_right():
    model = build(llama).requires_grad_(False)
    sharded, arguments = sharded_llama(model), batch(model)
    assert not sharded(**arguments).loss.requires_grad
    for thawed in ("model.norm.weight", "model.layers.0.mlp.up_proj.weight"):
        for module in (model, sharded):
            module.get_parameter(thawed).requires_grad_()
            module(**arguments).loss.backward()
        assert_same_gradients(sharded, model, 2e-6)
    for module in (model, sharded):
        module.requires_grad_().zero_grad()
        module(**arguments).loss.backward()
    assert_same_gradients(sharded, model, 2e-6)


def test_train_then_eval_are_each_right():
    model = build(gpt2, vocab_size=37, resid_pdrop=0.5)
    sharded, arguments = sl.shard_module(model, TENSOR_PARALLEL[gpt2], INPUTS, mesh=MESH), batch(model)
    expected = copy.deepcopy(model).eval()(**arguments).loss.item()
    for _ in range(2):
        losses = [sharded.train()(**arguments).loss.item() for _ in range(2)]
        assert sharded.training and losses[0] != losses[1] and expected not in losses
        assert sharded.eval()(**arguments).loss.item() == pytest.approx(expected, abs=2e-6)


def test_arguments_by_position_and_by_name_and_every_field_of_the_output_class():
    model = build(bert, attn_implementation="eager")
    sharded, arguments = sl.shard_module(model, TENSOR_PARALLEL[bert], INPUTS, mesh=MESH), batch(model)
    ids, mask = arguments["input_ids"], arguments["attention_mask"]
    result = sharded(ids, mask, output_hidden_states=True, output_attentions=True)
    expected = model(ids, mask, output_hidden_states=True, output_attentions=True)
    assert type(result) is type(expected) and list(result) == list(expected) and result.loss is None
    assert result.logits.type == sl.Type("<dp: S(0), tp: S(2)>") and result[0] is result["logits"]
    for field in ("hidden_states", "attentions"):
        torch.testing.assert_close([x.full() for x in result[field]], list(expected[field]))
    (logits,) = sharded(input_ids=ids, attention_mask=mask, return_dict=False)
    torch.testing.assert_close(logits.full(), expected.logits)
    with pytest.raises(TypeError, match="multiple values for argument 'input_ids'"):
        sharded(ids, input_ids=ids)


def test_a_change_to_the_settings_of_the_original_is_seen():
    model = build(llama)
    sharded, arguments = sharded_llama(model), batch(model)
    assert sharded(**arguments).past_key_values is not None
    sharded.config.use_cache = False
    assert sharded(**arguments).past_key_values is None
    before = sharded.plan(**arguments).collectives
    checkpointed(model)
    assert len(sharded.plan(**arguments).collectives) > len(before)
    with model.model.norm.register_forward_hook(lambda module, args, result: 0 * result):
        assert not sharded(**arguments).logits.full().any()
    assert sharded(**arguments).logits.full().any()


def test_a_setting_is_read_and_written_through_the_sharded_module():
    sharded, x = sl.shard_module(nn.LeakyReLU(0.5), mesh=MESH), -torch.ones(1)
    assert (sharded.negative_slope, sharded(x).item()) == (0.5, -0.5)
    sharded.negative_slope = 2.0
    assert sharded(x).item() == -2.0


def test_a_backward_hook_is_refused_rather_than_ignored():
    model = build(mlp)
    model[2].register_full_backward_hook(lambda module, inputs, outputs: (0 * inputs[0],))
    with pytest.raises(sl.ShardTypeError, match="backward hook"):
        sl.shard_module(model, mesh=MESH)(randn(4, 6))


def test_the_original_is_left_as_it_was_and_may_give_up_its_weights():
    model = build(llama)
    before, arguments = list(model.parameters()), batch(model)
    sharded, expected = sharded_llama(model), model(**arguments).loss
    sharded(**arguments).loss.backward()
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), before, strict=True))
    assert model(**arguments).loss == expected
    model.to("meta")
    torch.testing.assert_close(sharded.eval()(**arguments).loss.full(), expected)


@dataclasses.dataclass
class Scores:
    first: torch.Tensor
    rest: dict


class Nested(nn.Module):
    def forward(self, features, *more, scale=1.0, **named):
        return Scores(features["a"] * scale, {"b": features["b"] + sum(more) + named["extra"], "note": "text"})


def test_pytrees_go_in_and_out_and_inputs_types_their_parts():
    inputs = {"features": {"a": "<dp: S(0)>", "b": "<tp: S(1)>"}, "extra": "<dp: S(0)>"}
    x = randn(4, 6)
    result = sl.shard_module(Nested(), {}, inputs, mesh=MESH)({"a": x, "b": x}, x, x, scale=3.0, extra=x)
    assert (str(result.first.type), str(result.rest["b"].type)) == ("<dp: S(0), tp: I>", "<dp: S(0), tp: S(1)>")
    torch.testing.assert_close([result.first.full(), result.rest["b"].full()], [3 * x, 4 * x])
    assert result.rest["note"] == "text"


def test_pytorchs_own_transformer_layer_is_right_in_training_and_in_inference():
    model = build(lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True))
    types = {"*.in_proj_*": "<tp: S(0, blocks=3)>", "linear1.*": "<tp: S(0)>", "linear2.weight": "<tp: S(1)>"}
    sharded, x = sl.shard_module(model, types, {"src": "<dp: S(0)>"}, "dp", MESH), randn(4, 5, 8)
    sharded(x).full().square().sum().backward()
    model(x).square().sum().backward()
    assert_same_gradients(sharded, model, 1e-10)
    with torch.no_grad():
        torch.testing.assert_close(sharded.eval()(x).full(), model(x))
        assert sharded.plan(x).fallbacks == []


@pytest.mark.parametrize(
    "wrap", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm], ids=lambda f: f.__name__
)
def test_a_parametrised_weight_is_right_call_after_call(wrap):
    model, reference = (build(lambda: wrap(nn.Linear(6, 4))) for _ in range(2))
    sharded = sl.shard_module(model, {}, {"input": "<dp: S(0)>"}, "dp", MESH)
    for rows in (3, 4, 4):
        sharded(randn(rows, 6)).full().square().sum().backward()
        reference(randn(rows, 6)).square().sum().backward()
    assert_same_gradients(sharded, reference, 1e-10)
    torch.testing.assert_close(sharded.full_state_dict(), reference.state_dict())


def test_the_options_of_shard_fn_pass_through():
    model, arguments = build(llama), batch(build(llama))
    apart = agrees(model, MESH, TENSOR_PARALLEL[llama], fsdp="dp", bucket_mb=0, overlap=False, regather_weights=False)
    assert len(sharded_llama(model).plan(**arguments).collectives) < len(apart.collectives)
    with pytest.raises(sl.ShardTypeError, match="explicit"):
        sharded_llama(model, collectives="explicit").plan(**arguments)
    with pytest.raises(sl.ShardTypeError, match="rng must be"):
        sharded_llama(model, rng="global")


def test_a_large_model_is_planned_on_an_abstract_mesh():
    with torch.device("meta"):
        model = llama(hidden_size=8192, intermediate_size=28_672, num_attention_heads=64, num_key_value_heads=8)
    sharded = sl.shard_module(model, TENSOR_PARALLEL[llama], INPUTS, "dp", sl.Mesh.abstract({"dp": 128, "tp": 8}))
    ids = torch.empty(128, 4096, dtype=torch.long, device="meta")
    plan = sharded.plan(input_ids=ids, labels=ids, use_cache=False)
    assert plan.fallbacks == [] and {c.axes for c in plan.collectives} >= {("dp",), ("tp",)}


def test_a_method_of_the_original_is_not_silently_run_on_its_stale_weights():
    sharded = sharded_llama(build(llama))
    with pytest.raises(AttributeError, match=r"\.module\.generate is the original's"):
        sharded.generate  # noqa: B018
    assert "model.layers.*.mlp.down_proj.weight: <dp: S(0), tp: S(1)> x 2" in repr(sharded)


def test_a_deep_copy_runs_on_weights_of_its_own():
    model, x = nn.Linear(6, 4).double(), randn(4, 6)
    sharded = sl.shard_module(model, {"*": "<tp: S(0)>"}, fsdp="dp", mesh=MESH)
    sharded(x)
    frozen = copy.deepcopy(sharded).eval().requires_grad_(False)
    sharded.load_state_dict({name: 0 * tensor for name, tensor in model.state_dict().items()})
    torch.testing.assert_close(frozen(x).full(), model(x))
    assert sharded.training and sharded.params["bias"].requires_grad and not sharded(x).full().any()


def test_a_moved_module_has_a_mode_of_its_own():
    model, x = nn.Sequential(nn.BatchNorm1d(6)).double(), randn(4, 6)
    trainer = sl.shard_module(model, mesh=MESH)
    serving = sl.shard_module(trainer, mesh=sl.Mesh.simulated({"tp": 4})).eval()
    torch.testing.assert_close(serving(x).full(), copy.deepcopy(model).eval()(x))
    torch.testing.assert_close(trainer(x).full(), model.train()(x))


def test_a_weight_that_is_replaced_in_params_is_not_ignored():
    sharded = sl.shard_module(nn.Linear(6, 4), mesh=MESH)
    sharded.params["bias"] = sl.shard(torch.zeros(4), "<dp: I>", MESH)
    with pytest.raises(sl.ShardTypeError, match=r"(?s)has been replaced.*load_state_dict"):
        sharded(torch.ones(6))


def test_an_iterator_among_the_arguments_reaches_forward_unread():
    class Scaled(nn.Module):
        def forward(self, x, scales):
            return x * sum(scales)

    assert sl.shard_module(Scaled(), mesh=MESH)(torch.ones(()), iter([1, 2])).item() == 3


def through_data(model):
    model[0].weight.data += 1
    model[0].merged = True


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", [lambda model: nn.init.zeros_(model[0].weight), through_data])
def test_a_change_to_the_originals_weights_warns_once_and_an_export_into_it_does_not(change):
    model, x = build(mlp), randn(4, 6)
    sharded = sl.shard_module(model, MLP, fsdp="dp", mesh=MESH)
    sharded(x).full().sum().backward()
    torch.optim.SGD(sharded.parameters(), 0.1).step()
    model.load_state_dict(sharded.full_state_dict())
    sharded(x)
    change(model)
    with pytest.warns(UserWarning, match=r"0\.weight has changed.*sl\.parallelize") as caught:
        sharded(x)
    assert caught[0].filename == __file__
    sharded(x)


@pytest.mark.parametrize("use", [sl.plan, lambda module, x: module(x)], ids=["plan", "call"])
def test_moving_the_original_to_the_meta_device_frees_its_weights(use):
    sharded = sl.shard_module(build(mlp), MLP, mesh=MESH)
    use(sharded, randn(4, 6))
    original = weakref.ref(sharded.module[0].weight)
    sharded.module.to("meta")
    gc.collect()
    assert original() is None
