"""A Llama-style language model as single-device functions whose signatures say how it is split.

The batch is split over `dp`. Heads, hidden units and the vocabulary are split over `tp`. With no mesh in
force and plain tensors, these are ordinary PyTorch functions.
"""

from collections.abc import Callable
from typing import Annotated, Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import shardlang as sl

Params = dict[str, Any]

BATCH = "<dp: S(0), tp: I>"
SEQUENCE = "<dp: S(0), tp: S(1)>"

# The type in which each kind of weight is used. Whatever type it is stored in, it is resharded to this.
COMPUTE = {"column": "<dp: R, tp: S(0)>", "row": "<dp: R, tp: S(1)>", "gain": "<dp: R, tp: I>"}
STORAGE = {"column": "<dp: I, tp: S(0)>", "row": "<dp: I, tp: S(1)>", "gain": "<dp: I, tp: I>"}
FSDP_STORAGE = {"column": "<tp: S(0), dp: S(0)>", "row": "<tp: S(1), dp: S(0)>", "gain": "<tp: I, dp: S(0)>"}

Column = Annotated[Tensor, COMPUTE["column"]]
Row = Annotated[Tensor, COMPUTE["row"]]
Gain = Annotated[Tensor, COMPUTE["gain"]]
Tokens = Annotated[Tensor, BATCH]
Gathered = Annotated[Tensor, "<dp: S(0), tp: R>"]


@attrs.frozen
class Config:
    """The model's sizes. `sequence_parallel` splits the sequence over `tp` between the blocks."""

    vocab: int = 256
    width: int = 128
    hidden: int = 352
    layers: int = 2
    heads: int = 8
    kv_heads: int = 4
    rope_base: float = 10_000.0
    sequence_parallel: bool = True

    def __attrs_post_init__(self) -> None:
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            raise ValueError(f"width must be a multiple of 2 * heads, and heads of kv_heads: {self}")

    @property
    def head_dim(self) -> int:
        """The width of one attention head."""
        return self.width // self.heads

    @property
    def residual(self) -> str:
        """The type of the activations that pass from block to block."""
        return SEQUENCE if self.sequence_parallel else BATCH


LLAMA_70B = Config(vocab=128_256, width=8192, hidden=28_672, layers=80, heads=64, kv_heads=8, rope_base=5e5)


def _tree(config: Config, leaf: Callable[..., Any]) -> Params:
    """A tree shaped like the parameters, of `leaf(kind, *shape)`."""
    width, hidden, kv_width = config.width, config.hidden, config.kv_heads * config.head_dim
    return {
        "embedding": leaf("column", config.vocab, width),
        "layers": [
            {
                "attention_norm": leaf("gain", width),
                "q": leaf("column", width, width),
                "k": leaf("column", kv_width, width),
                "v": leaf("column", kv_width, width),
                "out": leaf("row", width, width),
                "mlp_norm": leaf("gain", width),
                "gate": leaf("column", hidden, width),
                "up": leaf("column", hidden, width),
                "down": leaf("row", width, hidden),
            }
            for _ in range(config.layers)
        ],
        "norm": leaf("gain", width),
        "head": leaf("column", config.vocab, width),
    }


def init(
    config: Config, seed: int = 0, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> Params:
    """Whole parameters. A seed gives the same ones in every process; the meta device allocates nothing."""
    generator = torch.Generator().manual_seed(seed)

    def leaf(kind: str, *shape: int) -> Tensor:
        if kind == "gain" or torch.device(device).type == "meta":
            return torch.ones(shape, dtype=dtype, device=device, requires_grad=True)
        weight = torch.randn(shape, generator=generator) * (2 * shape[1]) ** -0.5
        return weight.to(device, dtype).requires_grad_()

    return _tree(config, leaf)


def storage_types(config: Config, fsdp: bool = True) -> Params:
    """The types to give `sl.shard`. With `fsdp`, each weight is also split over `dp` between its uses."""
    return _tree(config, lambda kind, *shape: (FSDP_STORAGE if fsdp else STORAGE)[kind])


def compute_types(config: Config) -> Params:
    """The type that each weight has while it is used."""
    return _tree(config, lambda kind, *shape: COMPUTE[kind])


def named(params: Params) -> dict[str, Any]:
    """The leaves of a tree of parameters, by names such as "layers.0.q"."""
    leaves = {name: value for name, value in params.items() if name != "layers"}
    for index, weights in enumerate(params["layers"]):
        leaves |= {f"layers.{index}.{name}": value for name, value in weights.items()}
    return leaves


def rotary_table(config: Config, length: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """The cosines and sines that `rotate` takes, each of shape [length, head_dim]."""
    exact = torch.promote_types(dtype, torch.float32)
    steps = torch.arange(0, config.head_dim, 2, dtype=exact, device=device)
    frequencies = config.rope_base ** (steps / -config.head_dim)
    angles = torch.arange(length, dtype=exact, device=device).unsqueeze(1) * frequencies
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding: turn each pair of features by an angle that grows with the position."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([second, first], -1) * sin


def attend(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Causal grouped-query attention on tensors of shape [batch, sequence, heads * head_dim]."""
    q, k, v = (x.view(*x.shape[:2], -1, cos.shape[-1]).transpose(1, 2) for x in (q, k, v))
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


@sl.shard_fn
def norm(x: Tensor, gain: Gain) -> Tensor:
    """RMSNorm over the last dimension."""
    return F.rms_norm(x, x.shape[-1:], gain, 1e-5)


@sl.shard_fn
def attention(x: Gathered, q: Column, k: Column, v: Column, out: Row, cos: Tensor, sin: Tensor) -> Tensor:
    """Self-attention, with a share of the heads on each rank of `tp`."""
    return F.linear(attend(F.linear(x, q), F.linear(x, k), F.linear(x, v), cos, sin), out)


@sl.shard_fn
def mlp(x: Gathered, gate: Column, up: Column, down: Row) -> Tensor:
    """SwiGLU, with a share of the hidden units on each rank of `tp`."""
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@sl.shard_fn
def decoder(layers: list[Params], x: Tensor, config: Config) -> Tensor:
    """The stack of layers, on activations of shape [batch, sequence, width]."""
    x = sl.reshard(x, config.residual)
    cos, sin = rotary_table(config, x.shape[1], x.dtype, x.device)
    for w in layers:
        # Each block returns a pending sum over `tp`. Adding it to `x` reduces it into the layout of `x`.
        x = x + attention(norm(x, w["attention_norm"]), w["q"], w["k"], w["v"], w["out"], cos, sin)
        x = x + mlp(norm(x, w["mlp_norm"]), w["gate"], w["up"], w["down"])
    return x


@sl.shard_fn
def embed(tokens: Tokens, table: Column) -> Tensor:
    """Look tokens up in a table whose rows are split over `tp`."""
    return F.embedding(tokens, table)


@sl.shard_fn
def unembed(x: Gathered, head: Column) -> Annotated[Tensor, "<dp: S(0), tp: S(-1)>"]:
    """Score each token of the vocabulary, which stays split over `tp`."""
    return F.linear(x, head)


@sl.shard_fn
def logits(params: Params, tokens: Tokens, config: Config) -> Tensor:
    """The scores of the token that follows each position."""
    x = decoder(params["layers"], embed(tokens, params["embedding"]), config)
    return unembed(norm(x, params["norm"]), params["head"])


@sl.shard_fn
def loss(params: Params, tokens: Tokens, targets: Tokens, config: Config) -> Tensor:
    """The mean cross-entropy over the whole batch."""
    return F.cross_entropy(logits(params, tokens, config).flatten(0, 1), targets.flatten())
