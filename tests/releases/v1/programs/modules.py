import torch
import transformers

import shardlang as sl

torch.manual_seed(0)  # under torchrun, every process must build the same weights and batch
config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
llama = transformers.LlamaForCausalLM(config)
ids = torch.randint(100, (4, 16))

mesh = sl.Mesh.simulated({"dp": 2, "tp": 2})  # under torchrun: sl.Mesh.distributed(...)
types = sl.types_from_tp_plan(llama)
batch = {"input_ids": "<dp: S(0)>", "attention_mask": "<dp: S(0)>", "labels": "<dp: S(0)>"}
model = sl.shard_module(llama, types, inputs=batch, fsdp="dp", mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

loss = model(input_ids=ids, labels=ids).loss
loss.backward()
sl.clip_grad_norm_(model.params, 1.0)
optimizer.step()
optimizer.zero_grad()

assert abs(loss.item() - llama(input_ids=ids, labels=ids).loss.item()) < 1e-5
print(model.plan(input_ids=ids, labels=ids))

data = sl.shard_module(llama, {}, batch, mesh=sl.Mesh.simulated({"dp": 4}))
data(input_ids=ids, labels=ids).loss.backward()

full = sl.shard_module(llama, {}, batch, fsdp="dp", mesh=sl.Mesh.simulated({"dp": 4}))
assert full.params["lm_head.weight"].shards[0].shape == (25, 32)

rows = dict.fromkeys(batch, "<node: S(0), dp: S(0)>")
hybrid = sl.shard_module(llama, {}, rows, fsdp="dp", mesh=sl.Mesh.simulated({"node": 2, "dp": 2}))
hybrid(input_ids=ids, labels=ids).loss.backward()

by_hand = {
    "*.embed_tokens.weight": "<tp: S(0)>",
    "*.[qkv]_proj.weight": "<tp: S(0)>",
    "*.o_proj.weight": "<tp: S(1)>",
    "*.gate_proj.weight": "<tp: S(0)>",
    "*.up_proj.weight": "<tp: S(0)>",
    "*.down_proj.weight": "<tp: S(1)>",
    "lm_head.weight": "<tp: S(0)>",
}
tensor = sl.shard_module(llama, by_hand, mesh=sl.Mesh.simulated({"tp": 2}))
assert {c.kind for c in tensor.plan(ids).collectives} == {"all_reduce"}

layers = {"model.layers.*": "<tp: S(1)> -> <tp: S(1)>"}
sequence = sl.shard_module(llama, types | layers, mesh=sl.Mesh.simulated({"tp": 2}))
assert "reduce_scatter" in {c.kind for c in sequence.plan(ids).collectives}

long = dict.fromkeys(batch, "<dp: S(0), cp: S(1)>")
context = sl.shard_module(llama, {}, long, fsdp=("dp", "cp"), mesh=sl.Mesh.simulated({"dp": 2, "cp": 2}))
context(input_ids=ids, labels=ids).loss.backward()

llama.save_pretrained("pretrained")

with torch.device("meta"):
    empty = transformers.LlamaForCausalLM(config)
large = sl.shard_module(empty, types, batch, fsdp="dp", mesh=mesh)
large.load_safetensors("pretrained")

model.save_checkpoint("run", optimizer, extra={"step": 1})

resumed = sl.shard_module(empty, types, batch, fsdp="dp", mesh=sl.Mesh.simulated({"dp": 4}))
resumed_optimizer = torch.optim.AdamW(resumed.parameters())
assert resumed.load_checkpoint("run", resumed_optimizer) == {"step": 1}

serving = sl.shard_module(model, types, mesh=sl.Mesh.simulated({"tp": 4})).eval()
cache, tokens = transformers.StaticCache(config, max_cache_len=24), [ids]
with torch.no_grad():
    for _ in range(8):
        logits = serving(tokens[-1], past_key_values=cache, logits_to_keep=1).logits
        tokens.append(logits.full().argmax(-1))
