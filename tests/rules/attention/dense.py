"""Dense equivalents of the attention kernels, which are the tests' references and stand in where a device has none."""

import contextlib
import itertools
import math

import torch


def attention(query, key, value, visible, modify=lambda scores: scores, scale=None):
    """The result and the log-sum-exp, for tensors of [..., heads, length, width]. A row that sees nothing gives 0."""
    key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = modify(query @ key.mT * (scale or query.shape[-1] ** -0.5))
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True)
    return weights / total.masked_fill(total == 0, 1) @ value, total.squeeze(-1).log()


def flex(query, key, value, score_mod=None, mask_mod=None):
    """`flex_attention` for functions that work on broadcast indices."""
    sizes = (*query.shape[:3], key.shape[2])
    grid = [torch.arange(n, device=query.device).view(-1, *[1] * (3 - dim)) for dim, n in enumerate(sizes)]
    modify = (lambda scores: score_mod(scores, *grid)) if score_mod else lambda scores: scores
    return attention(query, key, value, mask_mod(*grid) if mask_mod else True, modify)


def varlen(query, key, value, queries, keys, left=-1, right=-1, scale=None):
    """`varlen_attn`. As in FlashAttention, a window is measured with a document's last query at its last key."""
    visible = torch.zeros(len(query), len(key), dtype=torch.bool, device=query.device)
    for (a, b), (c, d) in zip(itertools.pairwise(queries.tolist()), itertools.pairwise(keys.tolist()), strict=True):
        ahead = torch.arange(c - d, 0, device=query.device) - torch.arange(a - b, 0, device=query.device)[:, None]
        visible[a:b, c:d] = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    out, lse = attention(*(t.transpose(0, 1) for t in (query, key, value)), visible, scale=scale)
    return out.transpose(0, 1).contiguous(), lse


def _flash(query, key, value, queries, keys, max_q, max_k, causal, options):
    assert queries.dtype == keys.dtype == torch.int32 and queries[0] == keys[0] == 0
    assert 0 <= queries.diff().min() <= queries.diff().max() <= max_q and keys.diff().min() >= 0
    assert keys.diff().max() <= max_k and queries[-1] <= len(query) and keys[-1] <= len(key)
    left, right = (options.get(f"window_size_{side}", -1) for side in ("left", "right"))
    wide = [t.to(torch.promote_types(t.dtype, torch.float32)) for t in (query, key, value)]
    return varlen(*wide, queries, keys, left, 0 if causal else right, options.get("scale"))


def _forward(query, key, value, queries, keys, max_q, max_k, dropout_p, causal, debug, **options):
    out, lse = _flash(query, key, value, queries, keys, max_q, max_k, causal, options)
    out[int(queries[-1]) :] = math.nan
    return out.to(query.dtype), lse.float().contiguous(), *(query.new_empty(0) for _ in range(3))


def _backward(gradient, query, key, value, out, lse, queries, keys, max_q, max_k, dropout_p, causal, *_, **options):
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), _NO_KEYS), torch.enable_grad():
        leaves = [t.detach().requires_grad_() for t in (query, key, value)]
        out, _ = _flash(*leaves, queries, keys, max_q, max_k, causal, options)
        gradients = [t.contiguous() for t in torch.autograd.grad(out, leaves, gradient.to(out.dtype))]
    # The real kernel leaves the rows that are in no document uninitialised.
    for found, offsets in zip(gradients, (queries, keys, keys)):
        found[int(offsets[-1]) :] = math.nan
    return tuple(gradients)


_NO_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


@contextlib.contextmanager
def flash_attention_kernel():
    """Gives FlashAttention's variable-length kernel, under `varlen_attn`, to the CPU and to the stand-in for CUDA."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for device in ["CPU", "CUDA"] if torch.version.cuda is None else ["CPU"]:
            library.impl("_flash_attention_forward", _forward, device)
            library.impl("_flash_attention_backward", _backward, device)
        yield
