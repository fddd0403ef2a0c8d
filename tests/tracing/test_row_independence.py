"""A function of `sl.route` gives one device's result on a mesh, or is refused at the line that would not."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl

EXPERTS, WIDTH = 6, 4
TABLE = torch.linspace(1, 2, 2048, dtype=torch.float64)[:, None]
PAIR = [torch.full((WIDTH,), 2.0, dtype=torch.float64), torch.ones(WIDTH, dtype=torch.float64)]
LAYOUTS = {
    "both": ("<ep: S(0)>", "<ep: S(0)>"),
    "tokens": ("<ep: S(0)>", ""),
    "experts": ("", "<ep: S(0)>"),
}
product = sl.grouped_matmul


def owners(counts):
    return torch.arange(len(counts), device=counts.device).repeat_interleave(counts)


def owners_without_a_read(rows, counts):
    return torch.repeat_interleave(counts, output_size=len(rows))


def places(rows, counts):
    """Each row's position among those of its expert."""
    return torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[owners(counts)]


def each(rows, counts, step):
    return torch.cat([step(expert, own) for expert, own in enumerate(rows.split(counts.tolist()))])


def padded(rows, counts, w):
    where = owners(counts), places(rows, counts)
    buffer = rows.new_zeros(len(w), int(counts.max()), WIDTH)
    buffer[where] = rows
    return torch.bmm(buffer, w)[where]


def written_by_slices(rows, counts, w):
    out, start = torch.zeros_like(rows), 0
    for expert, end in enumerate(counts.cumsum(0).tolist()):
        out[start:end] += rows[start:end] @ w[expert] * 0.5
        start = end
    return out


def written_by_masks(rows, counts, w):
    out = torch.zeros_like(rows)
    for expert in range(len(w)):
        out[owners(counts) == expert] += rows[owners(counts) == expert] @ w[expert]
    return out


def as_transformers_loops(rows, counts, w):
    out, mask = torch.zeros_like(rows), F.one_hot(owners(counts), len(counts)).T
    for expert in mask.sum(1).greater(0).nonzero():
        (index,) = torch.where(mask[expert[0]])
        out.index_add_(0, index, F.linear(rows[index], w[expert[0]]))
    return out


def selected_by_where(rows, counts, w):
    out = rows @ PAIR[0].diag()
    for expert, matrix in enumerate(w):
        out = torch.where(owners(counts)[:, None] != expert, out, rows @ matrix)
    return out


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, counts, w):
        ctx.save_for_backward(counts, w)
        return product(rows, counts, w)

    @staticmethod
    def backward(ctx, gradient):
        counts, w = ctx.saved_tensors
        return product(gradient, counts, w.mT), None, None


RIGHT = {
    "repeated bias": lambda r, n, w: product(r, n, w) + w[:, 0].repeat_interleave(n, 0),
    "repeated without a read": lambda r, n, w: r * w[:, 0].repeat_interleave(n, 0, output_size=len(r)),
    "indexed": lambda r, n, w: (r[:, None] @ w[owners(n)])[:, 0] * w[owners_without_a_read(r, n), 0],
    "embedding": lambda r, n, w: r * F.embedding(owners(n), w[:, 1]),
    "gather": lambda r, n, w: r * w[:, 0].gather(0, owners(n)[:, None].expand_as(r)),
    "searched": lambda r, n, w: r * w[torch.bucketize(torch.arange(len(r)), n.cumsum(0), right=True), 0],
    "one-hot": lambda r, n, w: r + F.one_hot(owners(n), len(n)).to(r) @ w[:, 0],
    "masks": lambda r, n, w: sum((owners(n) == e)[:, None] * (r @ w[e]) for e in range(len(n))),
    "all, then chosen": lambda r, n, w: torch.einsum("nd,edh->neh", r, w)[torch.arange(len(r)), owners(n)],
    "offsets": lambda r, n, w: torch.cat([x @ m for x, m in zip(r.tensor_split(n.cumsum(0)[:-1].cpu()), w)]),
    "loop": lambda r, n, w: each(r, n, lambda e, x: F.gelu(x @ w[e][:, :2] * 2) / w[e].norm() + PAIR[0][:2]),
    "flat weights": lambda r, n, w: each(r, n, lambda e, x: x @ w.flatten(0, 1)[e * WIDTH : (e + 1) * WIDTH]),
    "own norm": lambda r, n, w: product(r, n, w / w.abs().amax((1, 2), keepdim=True)),
    "active experts": lambda r, n, w: product(r, n[n > 0], w[n > 0]),
    "features": lambda r, n, w: product(r, n, w[:, [1, 0, 3, 2]]) * torch.arange(WIDTH) + torch.ones(len(r), 1),
    "weight norm": lambda r, n, w: product(r, n, torch._weight_norm(w, w[:, :1, :1].exp(), 0)),
    "loss": lambda r, n, w: F.cross_entropy(product(r, n, w), r.argmax(1), reduction="none"),
    "largest": lambda r, n, w: product(r, n, w)[torch.arange(len(r)), r.argmax(1)],
    "chunks": lambda r, n, w: torch.cat([x.tanh() for x in product(r, n, w).split(64)]),
    "custom": lambda r, n, w: Product.apply(r, n, w.detach()),
    "aligned": lambda r, n, w: each(r, n, lambda e, x: (F.pad(x, (0, 0, 0, -len(x) % 8)) @ w[e])[: len(x)]),
    "attention within a row": lambda r, n, w: F.scaled_dot_product_attention(*[r.view(-1, 1, 2, 2)] * 3),
    "one-hot einsum": lambda r, n, w: torch.einsum("ne,nd,edh->nh", F.one_hot(owners(n), len(n)).to(r), r, w),
    "padded": padded,
    "slices": written_by_slices,
    "masked writes": written_by_masks,
    "transformers": as_transformers_loops,
    "where": selected_by_where,
}
COUNTS, NUMBER, POSITION = "values of its counts|number of rows", "expert's number", "position of a row"
BY_COUNTS = [
    (lambda r, n, w: r / n.repeat_interleave(n)[:, None], COUNTS),
    (lambda r, n, w: r / n.repeat_interleave(n, output_size=len(r))[:, None], COUNTS),
    (lambda r, n, w: r * n.sum(), COUNTS),
    (lambda r, n, w: r * (n / n.sum())[owners(n), None], COUNTS),
    (lambda r, n, w: r * (n > 0).sum(), COUNTS),
    (lambda r, n, w: product(r, n, w / n.clamp(1, 8)[:, None, None]), COUNTS),
    (lambda r, n, w: r * TABLE[n.max()], COUNTS),
    (lambda r, n, w: r * torch.tensor(n.tolist()).double().mean(), COUNTS),
    (lambda r, n, w: r * (n.max().item() / len(r) * len(n)), COUNTS),
    (lambda r, n, w: r.add(r, alpha=len(r)), COUNTS),
    (lambda r, n, w: r * torch.full_like(r, len(r)), COUNTS),
    (lambda r, n, w: each(r, n, lambda e, x: x * x.new_tensor(len(x))), f"{COUNTS}|{NUMBER}"),
    (lambda r, n, w: r @ w[n.argmax()], f"{COUNTS}|{NUMBER}"),
    (lambda r, n, w: r + torch.arange(len(r))[:, None], POSITION),
    (lambda r, n, w: r * (torch.arange(len(r)) % 2)[:, None], POSITION),
    (lambda r, n, w: r * torch.linspace(0, 1, len(r))[:, None], POSITION),
    (lambda r, n, w: r * (places(r, n) < 4096)[:, None], f"{POSITION}|{COUNTS}"),
    (lambda r, n, w: r * TABLE[torch.arange(len(r))], POSITION),
    (lambda r, n, w: r * TABLE[: len(r)], COUNTS),
    (lambda r, n, w: r * torch.ones_like(r).cumsum(0), "different rows in cumsum"),
    (lambda r, n, w: r * w[owners(n), 0].mean(0), "different rows in mean"),
    (lambda r, n, w: F.scaled_dot_product_attention(*[r[None, None]] * 3)[0, 0], "different rows in scaled_dot"),
    (lambda r, n, w: F.avg_pool1d(r.T, 3, 1, 1).T, "different rows in avg_pool"),
    (lambda r, n, w: F.layer_norm(r, r.shape), "different rows in layer_norm"),
    (lambda r, n, w: F.instance_norm(r.T[None])[0].T, "different rows in instance_norm"),
    (lambda r, n, w: F.batch_norm(r, None, None, training=True), "different rows in batch_norm"),
    (lambda r, n, w: r.flip(0), "different rows in flip"),
    (lambda r, n, w: r.roll(1), "different rows in roll"),
    (lambda r, n, w: r.sort(0)[0], "different rows in sort"),
    (lambda r, n, w: torch.fft.fft(r, dim=0).real, "different rows in fft"),
    (lambda r, n, w: r.tril(), "different rows in tril"),
    (lambda r, n, w: r - r[0], "different rows in sub"),
]
BY_EXPERT = [
    (lambda r, n, w: r * owners(n)[:, None], NUMBER),
    (lambda r, n, w: r * (owners_without_a_read(r, n) % 2)[:, None], NUMBER),
    (lambda r, n, w: r * (owners(n) == 5)[:, None], NUMBER),
    (lambda r, n, w: product(r, n, w * torch.arange(len(n))[:, None, None]), NUMBER),
    (lambda r, n, w: r / len(w), NUMBER),
    (lambda r, n, w: r * TABLE[owners(n)], NUMBER),
    (lambda r, n, w: r * w[(owners(n) + 1) % len(w), 0], NUMBER),
    (lambda r, n, w: each(r, n, lambda e, x: x * TABLE[e]), NUMBER),
    (lambda r, n, w: each(r, n, lambda e, x: x * PAIR[e % 2]), NUMBER),
    (lambda r, n, w: each(r, n, lambda e, x: x.relu() if e == 5 else x), NUMBER),
    (lambda r, n, w: r @ w[0], NUMBER),
    (lambda r, n, w: product(r, n, w / w.abs().max()), "different experts in max"),
    (lambda r, n, w: product(r, n, w.softmax(0)), "different experts in softmax"),
    (lambda r, n, w: torch.einsum("nd,edh->nh", r, w), "different experts in einsum"),
    (lambda r, n, w: product(r, n, w - w.mean(0)), "different experts in mean"),
]


def check(fn, layout):
    generator, (tokens, weights) = torch.Generator().manual_seed(0), LAYOUTS[layout]
    x, w = (
        torch.randn(s, generator=generator).double().requires_grad_() for s in [(9, WIDTH), (EXPERTS, WIDTH, WIDTH)]
    )
    choices = torch.randint(EXPERTS, (9, 2), generator=generator)
    function = sl.shard_fn(lambda *args: sl.route(fn, *args), in_types=[tokens, tokens, weights])
    sl.testing.check(function, x, choices, w, mesh=sl.Mesh.simulated({"ep": 3}))


def assert_refused(fn, message, layout):
    with pytest.raises(sl.ShardTypeError, match=message) as caught:
        check(fn, layout)
    assert inspect.getsource(fn).strip() in str(caught.value)


@pytest.mark.parametrize("layout", ["both", "tokens"])
@pytest.mark.parametrize("name", RIGHT)
def test_counts_may_choose_rows_and_weights(name, layout):
    check(RIGHT[name], layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("fn", "message"), BY_COUNTS)
def test_a_result_may_not_depend_on_counts_or_positions(fn, message, layout):
    assert_refused(fn, message, layout)


@pytest.mark.parametrize(("fn", "message"), BY_EXPERT)
def test_a_result_may_depend_on_its_experts_number_or_on_other_experts_only_if_each_rank_has_them_all(fn, message):
    check(fn, "tokens")
    assert_refused(fn, message, "both")


def test_a_list_with_an_entry_for_each_expert_is_refused():
    scales = [1.0] * 5 + [2.0]
    with pytest.raises(sl.ShardTypeError, match=f"(?s){NUMBER}.*IndexError"):
        check(lambda r, n, w: each(r, n, lambda e, x: x * scales[e]), "both")
