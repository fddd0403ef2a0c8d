"""Each message that the manual lists is one that a program gets, at its own line."""

import pathlib
import re
import warnings

import pytest
import torch
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import shardlang as sl

PAGE = (pathlib.Path(__file__).parent.parent / "docs" / "errors.md").read_text()
LISTED = re.findall(r"^\| `([^`]+)` \|", PAGE, re.MULTILINE)


def rows(count=4):
    return sl.shard(torch.ones(count, 2), "<dp: S(0)>")


def on_pieces(function, *args, **options):
    return sl.shard_fn(function, in_types=("<dp: V>", *[None] * (len(args) - 1)), **options)(*args)


def layer(device="cpu"):
    return sl.shard_module(torch.nn.Linear(2, 2, device=device), fsdp="dp")


def step_by_name(module):
    torch.optim.SGD(dict(module.named_parameters()).values()).step()


def step_unsynced(module):
    with sl.no_sync():
        module(rows()).sum().backward()
    torch.optim.SGD(module.parameters()).step()


def retraced():
    function = sl.shard_fn(lambda x: x + len(x))
    return [function(rows(count)) for count in range(1, 10)]


class AddsOne(torch.nn.Module):
    def forward(self, x, y):
        return x.add_(1) + y


def overlapping():
    both = torch.zeros(3)
    sl.parallelize(AddsOne())(both[:2], both[1:])


def attend(options):
    sl.shard_fn(lambda x: flex_attention(x, x, x, **options()))(sl.shard(torch.ones(1, 2, 4, 8), "<dp: S(1)>"))


BIASES = torch.ones(2)


def routed(fn, choice=0):
    sl.route(fn, rows(), torch.full((4, 1), choice), rows(2))


def staged(loss):
    mesh = sl.Mesh.simulated({"pp": 2})
    weights = [sl.shard(torch.ones(2, requires_grad=True), f"<pp: At({k})>", mesh) for k in (0, 1)]
    sl.accumulate(lambda x: loss(x, *weights))([torch.ones(2)] * 2)


@sl.shard_fn
def product(x, first, second):
    return (x * first * second).sum()


def freezing(x, first, second):
    loss = product(x, first, second)
    first.requires_grad_(False)
    return loss


def search(cluster):
    sl.search(torch.nn.Linear(64, 64), (torch.ones(8, 64),), cluster, mesh={"tp": 1})


PROGRAMS = {
    "Expected a dimension after S": lambda: sl.Type("<dp: S>"),
    "so it has no dimension": lambda: sl.shard(torch.ones(2, 2), "<dp: S(5)>"),
    "nothing says how to cut it": lambda: sl.shard(torch.ones(2), "<dp: V>"),
    "but the chunk rule gives": lambda: sl.from_local([torch.ones(1), torch.ones(3)], "<dp: S(0)>"),
    "item() never communicates": lambda: rows().item(),
    "would be stepped wrongly": lambda: sl.local_tensors(sl.shard(torch.ones(2, requires_grad=True), "<dp: R>")),
    "only some of the simulated ranks": lambda: step_by_name(layer()),
    "has left it as a pending sum": lambda: step_unsynced(layer()),
    "RANK is not set": lambda: sl.Mesh.distributed({"dp": 2}),
    "nothing says how to combine them": lambda: on_pieces(lambda x: x.mean(), rows(), out_types="<dp: I>"),
    "mixes <dp: V> with": lambda: on_pieces(lambda x, y: x + y, rows(), rows(2)),
    "takes a value that is <dp: V>": lambda: sl.all_reduce(rows(), "dp"),
    "is a plain tensor, but its signature says": lambda: on_pieces(lambda x: x, torch.ones(2)),
    "does not come out the same on ranks": lambda: on_pieces(
        lambda x, w: x * (w / x.shape[0]), rows(5), torch.ones(2, requires_grad=True)
    ),
    "writes into the argument": lambda: sl.shard_fn(lambda x: x.add_(1))(rows()),
    "needs a tensor's values": lambda: sl.shard_fn(lambda x: x.apply_(abs))(rows()),
    "go different ways": lambda: sl.shard_fn(lambda: torch.ones(2) * int(sl.axis_index("dp")))(),
    "shares its memory with": overlapping,
    "does not fit one example of torch.vmap": lambda: sl.shard_fn(
        lambda x: torch.vmap(lambda row: sl.reshard(row, "<dp: S(1)>"))(x)
    )(rows()),
    "The carry of this scan starts as": lambda: sl.shard_fn(
        lambda x: scan(lambda carry, row: (torch.cat([carry, row]), row.clone()), torch.ones(2), x)
    )(rows()),
    "The block mask was made for": lambda: attend(
        lambda: {"block_mask": create_block_mask(lambda b, h, q, k: q >= k, None, None, 2, 2, "cpu")}
    ),
    "A score or mask function cannot": lambda: attend(lambda: {"score_mod": lambda s, b, h, q, k: s if q > k else -s}),
    "that it did not ask for": lambda: sl.shard_fn(lambda x: x.softmax(0), collectives="explicit")(rows()),
    "was given a choice outside": lambda: routed(lambda rows, *_: rows, choice=2),
    "combines different rows": lambda: routed(lambda rows, *_: rows.softmax(0)),
    "sl.route computes with": lambda: routed(lambda rows, counts, _: rows * counts.sum()),
    "combines the weights of different experts": lambda: routed(lambda rows, _, weights: rows / weights.norm()),
    "with a row for each of the": lambda: routed(lambda rows, counts, _: rows + BIASES.repeat_interleave(2)[0]),
    "but out_like says": lambda: sl.local(lambda x: x[0], out_like=torch.ones(3))(rows()),
    "so it needs sl.local": lambda: on_pieces(lambda x: sl.all_to_all(x, "dp", counts=[1, 1]), rows()),
    "needs a result of a pipeline": lambda: staged(lambda *args: product(*args).item()),
    "a pipeline only sends forward": lambda: staged(lambda *args: sl.reshard(product(*args), "<pp: At(0)>").sin()),
    "but before that call runs": lambda: staged(freezing),
    "matches no parameter or buffer": lambda: sl.shard_module(torch.nn.Linear(2, 2), {"wieght": "<dp: S(0)>"}),
    "Nothing has been loaded into": lambda: layer("meta")(rows()),
    "would take the norm of this process's shards": lambda: torch.nn.utils.clip_grad_norm_(layer().parameters(), 1),
    "is not one of those known by name": lambda: sl.Cluster("H1000"),
    "ranks, but the cluster has": lambda: sl.shard_fn(torch.sin).plan(rows()).simulate(sl.Cluster("H100", 1, 1)),
    "can split a batch of": lambda: search(sl.Cluster("H100", 1, 7)),
    "Nothing fits": lambda: search(sl.Cluster("H100", 1, 1, memory=2**14)),
    "which the signature never names": lambda: sl.shard_fn(lambda x: x, in_types=("<data: V>",))(rows()),
    "reads an activation": lambda: staged(sl.shard_fn(lambda x, a, b: (y * b if (y := x * a).any() else y).sum())),
    "keeps changing": retraced,
}


@pytest.mark.parametrize("text", LISTED)
def test_a_listed_message_is_given_at_the_users_line(text):
    with sl.Mesh.simulated({"dp": 2}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            PROGRAMS[text]()
            messages = [f"{warning.message} {warning.filename}:{warning.lineno}" for warning in caught]
        except sl.ShardTypeError as error:
            messages = [str(error)]
    assert any(text in message and "test_errors.py:" in message for message in messages), messages


def test_every_program_here_is_in_the_manual():
    assert list(PROGRAMS) == LISTED
