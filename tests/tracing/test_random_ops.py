"""Random numbers: local streams, those of one device, and recomputation."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.reference import kinds, randn

KINDS = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
STREAMS = pytest.mark.parametrize("rng", ["local", "whole"])


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + torch.rand_like(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def _noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise = torch.library.custom_op("test_draws::noise", _noise, mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
untagged = torch.library.custom_op("test_draws::untagged", _noise, mutates_args=())
noise.register_fake(torch.empty_like)
untagged.register_fake(torch.empty_like)


def into_a_view(x):
    y = x.clone()
    y[1:, ::2].normal_()
    y.transpose(0, 2)[0].uniform_()
    return y


def after_an_unused_draw(x):
    torch.rand(7)
    F.dropout(x)
    return x + torch.rand_like(x)


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout, transposed": lambda x: F.dropout(x.transpose(0, 2), 0.3),
    "dropout in place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x),
    "dropout2d": lambda x: F.dropout2d(x[..., None]),
    "alpha_dropout": lambda x: F.alpha_dropout(x.mT, training=True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, training=True),
    "native_dropout": lambda x: torch.native_dropout(x.mT, 0.5, True)[0],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True),
    "rand": lambda x: x * torch.rand(x.shape),
    "randn": lambda x: x * torch.randn(x.shape),
    "randint": lambda x: x * torch.randint(9, x.shape),
    "randperm": lambda x: x[:, torch.randperm(6)],
    "rand_like": lambda x: torch.rand_like(x.mT),
    "randn_like": lambda x: torch.randn_like(x[:, ::2], dtype=torch.float32),
    "randint_like": lambda x: torch.randint_like(x, 3, 99),
    "like an expanded tensor": lambda x: torch.rand_like(x.mT.expand(2, -1, -1, -1)),
    "bernoulli": lambda x: torch.bernoulli(x.detach().mT.sigmoid()),
    "bernoulli of a number": lambda x: torch.bernoulli(x.detach(), 0.4),
    "bernoulli_": lambda x: x * x.new_empty(5, 1, 4).bernoulli_(),
    "bernoulli_ of a tensor": lambda x: torch.empty_like(x).bernoulli_(x.detach().sigmoid()),
    "normal": lambda x: torch.normal(x.detach().mT, x.detach().mT.exp()),
    "normal of a number": lambda x: torch.normal(x.detach(), 2.0),
    "poisson": lambda x: torch.poisson(x.detach().exp()),
    "binomial": lambda x: torch.binomial(torch.full_like(x, 9), x.detach().sigmoid()),
    "multinomial": lambda x: torch.multinomial(x.detach().flatten(0, 1).exp(), 2),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, hard=True),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "gamma": lambda x: torch.distributions.Gamma(x.exp(), 1.0, validate_args=False).rsample(),
    "dirichlet": lambda x: torch.distributions.Dirichlet(x.detach().exp(), validate_args=False).sample(),
    "uniform_": lambda x: x.clone().uniform_(-2, 2),
    "exponential_": lambda x: torch.empty_like(x).exponential_(),
    "cauchy_": lambda x: torch.empty_like(x).cauchy_(),
    "log_normal_": lambda x: torch.empty_like(x).log_normal_(),
    "geometric_": lambda x: torch.empty_like(x).geometric_(0.2),
    "random_": lambda x: torch.empty_like(x).random_(2, 50) + torch.empty_like(x).random_(7),
    "into a view": into_a_view,
    "after an unused draw": after_an_unused_draw,
    "of a pending sum": lambda x: F.dropout(x.sum(0)),
    "an autograd.Function": lambda x: Noisy.apply(x.mT),
    "a custom op": lambda x: x * noise(x.detach()),
}


def matches_one_device(name, mesh, type="<dp: S(0), tp: S(2)>"):
    fn, whole = sl.shard_fn(DRAWS[name], rng="whole"), randn(5, 6, 4)
    x = sl.shard(whole, type, mesh)
    mesh.manual_seed(11)
    results = [fn(x).full(), fn(x).full()]
    torch.manual_seed(11)
    expected = [DRAWS[name](whole), DRAWS[name](whole)]
    torch.testing.assert_close(results, expected, msg=lambda text: f"{name}: {text}")
    if expected[0].requires_grad:
        sum(y.square().sum() for y in results + expected).backward()
        torch.testing.assert_close(x.grad.full(), whole.grad)


@pytest.mark.parametrize("name", DRAWS)
def test_whole_draws_are_one_devices_call_after_call(name):
    matches_one_device(name, sl.Mesh.simulated({"dp": 2, "tp": 3}))


def draw_on_ranks():
    mesh, results = sl.Mesh.distributed({"dp": 2, "tp": 2}), {}
    for name, draw in DRAWS.items():
        torch.manual_seed(dist.get_rank())
        results[name] = sl.shard_fn(draw)(sl.shard(randn(5, 6, 4).detach(), "<dp: S(0)>", mesh)).full()
    for name in ("dropout", "into a view", "multinomial"):
        matches_one_device(name, mesh)
    return results


def test_replicas_draw_alike_in_processes_with_their_own_seeds_and_as_in_the_simulator(ranks):
    mesh = sl.Mesh.simulated({"dp": 2, "tp": 2})
    x = sl.shard(randn(5, 6, 4).detach(), "<dp: S(0)>", mesh)
    simulated = {name: sl.shard_fn(draw)(x).full() for name, draw in DRAWS.items()}
    for results in ranks.run(draw_on_ranks):
        torch.testing.assert_close(results, simulated)


@pytest.mark.parametrize("type", ["<dp: S(0), tp: R>", "<dp: V>"])
def test_every_shard_op_call_and_seed_has_its_own_stream(type):
    @sl.shard_fn(in_types=(type,))
    def draws(x):
        return torch.rand_like(x), checkpoint(lambda x: x * torch.rand_like(x), x, use_reentrant=False), Noisy.apply(x)

    mesh = sl.Mesh.simulated({"dp": 3, "tp": 2})
    x = sl.shard(torch.ones(3, 8, requires_grad=True), "<dp: S(0)>", mesh)

    def run(seed):
        mesh.manual_seed(seed)
        return [[tuple(shard.flatten().tolist()) for shard in y.shards] for _ in range(2) for y in draws(x)[:2]]

    first = run(0)
    assert first == run(0) and all(shards[::2] == shards[1::2] for shards in first)
    assert len({shard for shards in first + run(1) for shard in shards}) == 3 * 2 * 2 * 2


def test_a_ragged_piece_does_not_shift_the_streams_that_it_shares():
    @sl.shard_fn
    def draws(x: "<dp: V>", ragged: "<cp: V>"):
        for _ in range(len(ragged)):
            ragged = F.dropout(ragged)
        return torch.rand_like(x), torch.rand(3), ragged

    mesh = sl.Mesh.simulated({"dp": 2, "cp": 2})
    x, whole, _ = draws(sl.shard(torch.ones(4), "<dp: S(0)>", mesh), sl.shard(torch.ones(3), "<cp: S(0)>", mesh))
    assert torch.equal(x.shards[0], x.shards[1]) and not torch.equal(x.shards[0], x.shards[2])
    assert all(torch.equal(shard, whole.shards[0]) for shard in whole.shards)


@pytest.mark.parametrize("name", ["dropout", "dropout1d", "rand_like", "uniform_"])
def test_whole_draws_that_read_no_values_gather_nothing(name):
    x = sl.shard(randn(5, 6, 4), "<dp: S(0)>", sl.Mesh.simulated({"dp": 2}))
    assert kinds(sl.shard_fn(DRAWS[name], rng="whole").plan(x), "forward") == []


@KINDS
@STREAMS
def test_a_checkpoint_draws_the_same_again(reentrant, rng):
    mesh = sl.Mesh.simulated({"dp": 2})
    fn = sl.shard_fn(lambda x: checkpoint(lambda x: F.dropout(F.dropout(x)), x, use_reentrant=reentrant), rng=rng)
    x = sl.shard(torch.ones(64, requires_grad=True), "<dp: S(0)>", mesh)
    first, second = fn(x).full(), fn(x).full()
    (first + 10 * second).sum().backward()
    assert not torch.equal(first, second) and torch.equal(x.grad.full(), first + 10 * second)


@KINDS
@STREAMS
@pytest.mark.parametrize("reseeded", [False, True])
def test_a_checkpoint_around_calls_draws_the_same_again_and_leaves_the_stream_alone(reentrant, rng, reseeded):
    fn, x = sl.shard_fn(lambda x: F.dropout(x), in_types=("<dp: S(0)>",), rng=rng), torch.ones(64, requires_grad=True)
    with sl.Mesh.simulated({"dp": 2}) as mesh:
        mesh.manual_seed(3)
        plain = [fn(fn(x).full()).full() for _ in range(3)]
        mesh.manual_seed(3)
        kept = []
        for step in range(2):
            torch.manual_seed(0 if reseeded else step)
            kept.append(checkpoint(lambda x: fn(fn(x).full()).full(), x, use_reentrant=reentrant))
        (kept[0] + 10 * kept[1]).sum().backward()
        kept.append(fn(fn(x).full()).full())
    assert all(map(torch.equal, kept, plain)) and torch.equal(x.grad, plain[0] + 10 * plain[1])


@pytest.mark.parametrize(
    "function, options, message",
    [
        (lambda x: torch.rand(3, generator=torch.Generator()), {}, "generator"),
        (lambda x: x.clone().normal_(generator=torch.Generator()), {"rng": "whole"}, "generator"),
        (lambda x: F.dropout(x), {"rng": "whole", "in_types": ("<dp: V>",)}, "no whole to draw for"),
        (lambda x: untagged(x), {}, "nondeterministic_seeded"),
    ],
)
def test_a_draw_outside_the_meshs_streams_is_refused(function, options, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_fn(function, **options)(sl.shard(torch.ones(8), "<dp: S(0)>", sl.Mesh.simulated({"dp": 2})))
