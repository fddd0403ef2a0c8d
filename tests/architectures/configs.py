"""Shrinks an architecture's default config. Fields are recognised by their names, which transformers uses alike."""

import copy
import dataclasses
import functools
import re

import transformers

from tests.architectures.special_cases import FIELDS

VOCABULARY, FIRST_WORD = 128, 64
"""Special tokens come before `FIRST_WORD`."""
WIDTH, HEADS, LAYERS = 64, 4, 2
HEAD = WIDTH // HEADS

_DEPTH = r"(.*_)?(layers?|depths?|blocks|layers_per_stack|block_repeats|block_sizes|self_attends_per_block)"
_NOT_DEPTH = r".*(shared|dense|nextn|mtp|feature|extract|window|frozen|boundary|hash|topk|local|select|accept).*"
_UNLIKE_LAYERS = r"dense|sparse|interval|period|every|_step|cross_attention_layers|no_rope|_indexes|_indices"
"""Fields that make some layers differ from others, so that one layer is too few."""
_INDICES = r".*(_layers|layer_ids|_idxs?|_indexes|_indices|hook_ids|_blocks|feature_layer)"
_WIDTH = (
    r"(.*_)?((hidden|embed|embedding|emb|projection|proj|output|model|input_embedding)_(size|dim)s?(_global)?"
    r"|dims?|d_model|n_embd|width|(?<!num_)channels|d_latents|upsample_(groups|initial_channel))"
)
_NOT_WIDTH = r"(num|in|out|input|audio)_channels|(.*_)?(input|patch)_dim|(image|position)_embedding_size"
_INNER = r".*(intermediate|ffn|feed_?forward|mlp_dim|d_ff|dim_ff|dff|d_inner|n_inner|linear_units).*"
_ANYWHERE = {
    r".*(dropout|pdrop|drop_?path|layerdrop|drop_rate|drop_connect|jitter|mask_\w+_prob).*": 0.0,
    r".*vocab(_size)?(_per_layer_input|_base)?|codebook_size|num_embeddings": VOCABULARY,
    r".*experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts": 2,
    r"(?!.*shared).*_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_(kv_shared|nextn_predict|mtp)_layers|num_denoising": 0,
    r"(.*_)?(sliding_window(_size)?|attention_window(_size)?|attention_chunk_size|local_attention|index_topk)": 8,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 8,
    r"num_(queries|query_tokens|detection_tokens|latents)|two_stage_num_proposals|resampler_n(um)?_latents": 8,
    r"num_filters|mm_tokens_per_image|max_text_length": 4,
    r"max_(source|target)_positions": 32,
    r"max_position_embeddings|n_positions|max_seq_len|original_max_position_embeddings": 512,
}
"""The most that a field may be."""
_UNSET = {"vocab_size": VOCABULARY, "head_dim": HEAD, "num_key_value_heads": HEADS, "prediction_length": 4}
_UNSET |= {"context_length": 8}
_NARROW = {
    r".*(key_value_heads|kv_heads|query_groups|linear_num_key_heads)(_per_layer)?": HEADS // 2,
    r"(.*_)?heads?(_per_layer)?": HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|head_size|d_kv|d_head|dim_head|kv_channels|_rank|lowrank|headdim)": HEAD,
    _INNER: WIDTH * 3 // 2,
    _WIDTH: WIDTH,
}


def tiny_configs(name, layers, changes):
    """Yields configs to try, smallest first: one width throughout, all widths divided alike, and the widths kept."""
    default = transformers.AutoConfig.for_model(name)
    layers = LAYERS if re.search(_UNLIKE_LAYERS, " ".join(_field_names(default))) or name in FIELDS else layers
    for size in dict.fromkeys([(layers, None), (LAYERS, None), (LAYERS, 4), (LAYERS, 1)]):
        yield functools.partial(_shrunk, default, *size, {}, changes)


def _field_names(config):
    parts = [part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig)]
    return [*vars(config), *(name for part in parts for name in _field_names(part))]


def _shrunk(config, layers, divisor, tokens, special):
    if config.model_type == "timm_backbone":
        config = transformers.ResNetConfig(out_indices=[i % 5 for i in config.out_indices])
    stored = {field.name: config.attribute_map.get(field.name, field.name) for field in dataclasses.fields(config)}
    old = {name: copy.deepcopy(vars(config)[key]) for name, key in stored.items() if key in vars(config)}
    old |= {"out_indices": list(config.out_indices)} if vars(config).get("_out_indices") else {}
    old = {name: value for name, value in old.items() if name not in ("_out_indices", "_out_features")}
    new = {name: _smaller(name, value, divisor, tokens) for name, value in old.items()}
    _drop_layers(old, new, layers)
    _keep_relations(config, old, new)
    special = FIELDS.get(config.model_type, {}) | special
    for name, value in old.items():
        if isinstance(value, transformers.PreTrainedConfig):
            inner = special.pop(name, {})
            new[name] = _shrunk(value, layers, divisor, tokens, inner if isinstance(inner, dict) else {})
    return type(config)(**new | special)


def _smaller(name, value, divisor, tokens):
    if type(value) in (list, tuple):
        return type(value)(_smaller(name, item, divisor, tokens) for item in value)
    if value is None and divisor is None:
        return _UNSET.get(name)
    if type(value) not in (int, float):
        return value
    if re.fullmatch(r".*(token_ids?|token_index|_id)", name):
        return value if value < 8 else tokens.setdefault(value, 8 + len(tokens))
    if name == "vocab_size":
        return VOCABULARY
    for pattern, most in _ANYWHERE.items():
        if re.fullmatch(pattern, name):
            return type(value)(min(value, most))
    if type(value) is float or re.fullmatch(_NOT_WIDTH, name):
        return value
    if divisor:
        scales = re.fullmatch(f"{_INNER}|{_WIDTH}", name) and value >= 32
        return value // divisor if scales else value
    most = next((most for pattern, most in _NARROW.items() if re.fullmatch(pattern, name)), value)
    return 2 if (value, most) == (3, HEADS) else min(value, most)


def _drop_layers(old, new, layers):
    """Keeps a layer of each kind, and shortens the lists that have an entry for each layer or name some layers."""
    counts = [name for name in old if re.fullmatch(_DEPTH, name) and not re.fullmatch(_NOT_DEPTH, name)]
    for name in counts:
        if type(old[name]) is int:
            new[name] = min(old[name], layers)
        elif re.search("depths|num_blocks|repeats|block_sizes|of_layers", name) and _is_list(old[name], int):
            new[name] = [min(n, 1) for n in old[name]]
    main = next((name for name in ("num_hidden_layers", "num_layers", "depth", "n_layer") if name in counts), None)
    if main is None or type(depth := old[main]) is not int or depth <= layers:
        return
    if 1 < len(old.get("out_indices") or ()) < depth:
        new |= {main: len(old["out_indices"]), "out_indices": [i + 1 for i in range(len(old["out_indices"]))]}
        return
    lists = {name: value for name, value in old.items() if _is_list(value, object)}
    each = [name for name, value in lists.items() if len(value) == depth and (depth > 7 or "type" in name)]
    kinds = [[str(old[name][i]) for name in each if "type" in name] for i in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) >= layers else range(layers)
    new |= {main: len(kept)} | {name: [new[name][i] for i in kept] for name in each}
    for name in lists.keys() - each:
        if re.fullmatch(_INDICES, name) and _is_list(old[name], int) and max(old[name]) >= len(kept):
            new[name] = [len(kept) - 1]
        elif name == "vision_feature_layer":
            new[name] = [-1, -2]


def _keep_relations(config, old, new):
    heads = old.get("num_attention_heads")
    if heads and old.get("num_key_value_heads") == heads:
        new["num_key_value_heads"] = new["num_attention_heads"]
    if "kv_lora_rank" in old and old.get("head_dim") == old.get("qk_rope_head_dim") and "head_dim" in old:
        new["head_dim"] = new.get("qk_rope_head_dim")
    for name in ("image_size", "pretrain_image_size"):
        if type(old.get(name)) is int:
            patch = old.get("patch_size")
            new[name] = min(old[name], 4 * patch if type(patch) is int and patch > 7 else 64)
    if type(old.get("window_size")) is int and old.get("patch_size") == 4:
        new["window_size"] = 2
    if type(old.get("encoder_hidden_size")) is int and "downsampling_ratios" in old:
        new["encoder_hidden_size"] = 4
    if "mamba_n_heads" in old and "mamba_d_head" in old:
        inner = new.get("mamba_d_ssm") or new["hidden_size"] * new["mamba_expand"]
        new["mamba_d_head"] = inner // new["mamba_n_heads"]
    rope = new.get("rope_parameters")
    if rope and "mrope_section" in (*rope, *getattr(config, "ignore_keys_at_rope_validation", ())):
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _is_list(value, kind):
    return type(value) in (list, tuple) and len(value) > 0 and all(isinstance(item, kind) for item in value)
