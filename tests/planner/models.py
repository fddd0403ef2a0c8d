"""The models that the planner is checked on."""

import torch
import transformers

MIXED = {"param_dtype": torch.bfloat16, "grad_reduce_dtype": torch.float32}


def llama(layers, width, heads, kv_heads, hidden, vocab):
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=hidden,
        vocab_size=vocab,
    )


LLAMA_8B, LLAMA_70B = llama(32, 4096, 32, 8, 14336, 128256), llama(80, 8192, 64, 8, 28672, 128256)
DEEPSEEK = transformers.DeepseekV3Config()


def on_meta(config, rows, length):
    """A language model without weights, and its batch."""
    with torch.device("meta"):
        ids = torch.zeros(rows, length, dtype=torch.int64)
        return transformers.AutoModelForCausalLM.from_config(config), {"input_ids": ids, "labels": ids}
