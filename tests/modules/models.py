"""Tiny random Hugging Face models, their types and batches, and a comparison with one device."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
import transformers
from torch import nn

import shardlang as sl
from shardlang.cache import entry
from tests.reference import without_a_rule

COLUMN, ROW = "<tp: S(0)>", "<tp: S(1)>"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def llama(**changes):
    settings = {**SIZES, **TOKENS, "vocab_size": 37, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))


def gpt2(**changes):
    settings = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 32, "vocab_size": 50_257}
    settings |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings | changes))


def phi3(**changes):
    settings = {**SIZES, **TOKENS, "vocab_size": 37, "num_key_value_heads": 2}
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**settings | changes))


def bert(**changes):
    settings = {**SIZES, "vocab_size": 37, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**settings | changes))


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))


MLP = {"0.*": COLUMN, "2.weight": ROW}
TENSOR_PARALLEL = {
    llama: {
        "*.embed_tokens.weight": COLUMN,
        "*.[qkv]_proj.weight": COLUMN,
        "*.gate_proj.weight": COLUMN,
        "*.up_proj.weight": COLUMN,
        "*.o_proj.weight": ROW,
        "*.down_proj.weight": ROW,
    },
    gpt2: {
        "*.wte.weight": "<tp: S(0)>",
        "*.c_attn.*": "<tp: S(-1, blocks=3)>",
        "*.c_fc.*": "<tp: S(-1)>",
        "*.c_proj.weight": "<tp: S(0)>",
    },
    phi3: {
        "*.embed_tokens.weight": COLUMN,
        "*.qkv_proj.weight": "<tp: S(0, blocks=(2, 1, 1))>",
        "*.gate_up_proj.weight": "<tp: S(0, blocks=2)>",
        "*.o_proj.weight": ROW,
        "*.down_proj.weight": ROW,
        "lm_head.weight": COLUMN,
    },
    bert: {
        "*.word_embeddings.weight": COLUMN,
        "*.self.*": COLUMN,
        "*.intermediate.dense.*": COLUMN,
        "*.output.dense.weight": ROW,
        "cls.predictions.bias": COLUMN,
    },
}
BLOCKS = {llama: "model.layers.*", gpt2: "transformer.h.*", phi3: "model.layers.*", bert: "bert.encoder.layer.*"}
INPUTS = dict.fromkeys(("input_ids", "attention_mask", "labels"), "<dp: S(0), cp: S(1)>")


def build(make, dtype=torch.float64, **changes):
    """The same weights in every process, with no bias left at zero and no gain at one."""
    torch.manual_seed(0)
    model = make(**changes).to(dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def checkpointed(model, reentrant=False):
    """Turns gradient checkpointing on, by the name that every supported release of transformers has."""
    model.config.use_cache = False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def batch(model, rows=4, length=8, seed=0):
    """Rows that are padded to different lengths, with the padding's labels ignored."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, model.config.vocab_size, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.linspace(length, 2, rows).long()[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def assert_same_gradients(sharded, model, tolerance):
    assert list(sharded.params) == [name for name, _ in model.named_parameters()]
    got = {name: None if value.grad is None else value.grad.full() for name, value in sharded.params.items()}
    wanted = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def agrees(model, mesh, types, arguments=None, inputs=INPUTS, tolerance=2e-6, **options):
    """Asserts one device's loss and gradients, and no fallback. Returns the plan.

    These models take their norms and losses in float32, whatever the dtype of their weights.
    """
    arguments = batch(model) if arguments is None else arguments
    reference, sharded = copy.deepcopy(model), sl.shard_module(model, types, inputs, mesh=mesh, **options)
    expected, result = reference(**arguments), sharded(**arguments)
    assert type(result) is type(expected)
    torch.testing.assert_close(result.loss.full(), expected.loss, rtol=tolerance, atol=tolerance)
    expected.loss.backward()
    result.loss.backward()
    assert_same_gradients(sharded, reference, tolerance)
    plan = sharded.plan(**arguments)
    assert not without_a_rule(plan)
    return plan


def grid(mesh):
    """A mesh of dp=2 and tp=2 on the same four ranks."""
    return getattr(sl.Mesh, mesh.backend.kind)({"dp": 2, "tp": 2})


def pair(make, *args, **options):
    """A module on one device, and an equal one after `sl.parallelize`."""
    return build(make), sl.parallelize(build(make), *args, **options)


def whole(x):
    return x.full() if isinstance(x, sl.Sharded) else x


def assert_same_weights(model, reference, tolerance=1e-10):
    """Compares state dicts and gradients."""
    got, expected = (
        {name: whole(x.detach()) for name, x in module.state_dict().items()}
        | {f"{name}.grad": whole(p.grad) for name, p in module.named_parameters()}
        for module in (model, reference)
    )
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def step_both(model, reference, call, tolerance=1e-10):
    """Asserts that `call(module)` gives both the same result, and that its backward gives the same gradients."""
    got, expected = whole(call(model)), call(reference)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    for result in (got, expected):
        result.square().sum().backward()
    assert_same_weights(model, reference, tolerance)


@contextlib.contextmanager
def traces():
    """Yields a list that gains an item for each trace."""
    with mock.patch.object(entry, "trace_rank", wraps=entry.trace_rank) as tracing:
        yield tracing.call_args_list


def on_real_ranks(check, *args):
    check(sl.Mesh.distributed({"dp": 4}), *args)
