"""Tiny random models of transformers, chosen for what their checkpoints need, and the means to compare two of them."""

import torch
import transformers

import shardlang as sl

TEXT = {"vocab_size": 38, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 4}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
IMAGE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
IMAGE |= {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 38, "d_model": 16, "decoder_start_token_id": 0}
HALVES = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in [("layers", 1), ("ffn_dim", 24)]}
ARCHITECTURES = {
    "llama": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER),  # tied embeddings, and a scale that no file holds
    "phi3": ("CausalLM", DECODER),  # fused projections
    "gpt2": (
        "CausalLM",
        {"vocab_size": 38, "n_embd": 16, "n_layer": 1, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "gpt_neox": ("CausalLM", TEXT),  # its head is renamed
    "mixtral": ("CausalLM", EXPERTS | {"num_local_experts": 3}),  # experts are renamed, stacked and joined
    "qwen3_moe": ("CausalLM", EXPERTS | {"num_experts": 11, "moe_intermediate_size": 8}),  # expert 10 follows 9
    "bert": ("MaskedLM", TEXT),  # a tied bias
    "nomic_bert": ("", TEXT),  # a fused projection is split
    "t5": ("Seq2SeqLM", SEQ2SEQ | {"d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4}),  # four tied names
    "marian": ("Seq2SeqLM", SEQ2SEQ | HALVES | {"pad_token_id": 0}),  # tables of positions that are not saved
    "vit": ("ImageClassification", IMAGE),
    "resnet": ("ImageClassification", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),  # running statistics
    "llava": ("ImageTextToText", {"text_config": DECODER, "vision_config": IMAGE}),  # submodels that have moved
}


def auto_class(kind):
    task = ARCHITECTURES[kind][0]
    return getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")


def make(kind, seed=0, **changes):
    """No weight keeps its initial value, so one that is initialised instead of loaded shows."""
    torch.manual_seed(seed)
    settings = {name: dict(x) if isinstance(x, dict) else x for name, x in (ARCHITECTURES[kind][1] | changes).items()}
    model = auto_class(kind).from_config(transformers.AutoConfig.for_model(kind, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def whole(tensor):
    return (tensor.detach().full() if isinstance(tensor, sl.Sharded) else tensor.detach()).cpu()


def ties(model):
    first = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors(model).items()}


def assert_same_model(model, reference, but=()):
    found, expected = ({n: whole(x) for n, x in tensors(m).items() if n not in but} for m in (model, reference))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert type(model) is type(reference) and model.training == reference.training and ties(model) == ties(reference)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in reference.parameters()]
    assert getattr(model, "generation_config", None) == getattr(reference, "generation_config", None)


def output(model):
    ids = torch.arange(3, 15).view(2, 6)
    if model.main_input_name == "pixel_values":
        given = {"pixel_values": torch.arange(384.0).view(2, 3, 8, 8).sin()}
    else:
        given = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    with torch.no_grad():
        return whole(model(**given)[0])


def grid(mesh):
    return getattr(sl.Mesh, mesh.backend.kind)({"dp": 2, "tp": 2})
