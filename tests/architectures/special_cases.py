"""What the general rules of `configs.py` and `batches.py` cannot work out about some architectures."""

_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_DECODER = {"is_decoder": True, "add_cross_attention": True}
_TILES = {"image_grid_pinpoints": [[56, 56]]}
_WIDE_AUDIO = {"audio_config": {"intermediate_size": 256}}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SECTIONS = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_STAGES = {"depth_coefficient": 1.0, "width_coefficient": 1.0, "hidden_dim": 1280}

FIELDS = {
    "align": {"vision_config": _STAGES, "projection_dim": 320},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "audio-spectrogram-transformer": {"max_length": 64},
    "bamba": {"attn_layer_indices": [1]},
    "bit": {"num_groups": 4},
    "blip-2": {"image_token_index": 9, "num_query_tokens": 4},
    "blt": {"use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 9}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"layer_types": None},
    "dots1": _EXPERTS,
    "efficientnet": _STAGES,
    "encoder-decoder": {"decoder": _DECODER},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "esm": {"pad_token_id": 1, "mask_token_id": 3},
    "glm5_next": {"text_config": {"index_kpool": 4}},
    "glmasr": _WIDE_AUDIO,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None},
    "internvl": {"vision_config": {"image_size": [56, 56]}},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16, "input_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 256, "projector_input_dim": 64}},
    "llava_next": _TILES,
    "llava_next_video": _TILES,
    "llava_onevision": _TILES,
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 8},
    "mllama": {"vision_config": {"vision_output_dim": 128}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "paddleocr_vl": {"text_config": _SECTIONS},
    "perceiver": {"max_position_embeddings": 12},
    "qianfan_ocr": {"vision_config": {"image_size": [56, 56]}},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_shape": [3, 4], "axial_pos_embds_dim": [32, 32], "attn_layers": ["local", "local"]}
    | {"local_attn_chunk_length": 4},
    "textnet": {"image_size": [64, 64]},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "voxtral": _WIDE_AUDIO,
    "vitpose_backbone": {"image_size": [64, 64]},
    "xlnet": {"d_head": 16},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
}
"""Fields of the tiny config. A dict under the name of a part's config holds fields of that part."""
