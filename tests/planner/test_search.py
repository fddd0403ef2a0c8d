"""`sl.search`: its choices run, equal one device, and have the figures of their full plans."""

import collections
import copy
import functools
import io

import attrs
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardlang as sl
from shardlang.planner.batches import GlobalBatch
from shardlang.planner.code import literal
from shardlang.planner.layers import Layers
from shardlang.planner.losses import Labels, find_loss
from shardlang.planner.planner import Planner
from shardlang.planner.strategies import Strategy
from tests.planner import checks
from tests.planner.models import MIXED, llama, on_meta

FOUR = sl.Cluster("H100", 1, 4)


def text_batch(rows=8, length=8):
    """Its microbatches have different numbers of labels, and the last row has none."""
    ids = torch.randint(32, (rows, length), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[0, :5], labels[3, 2:], labels[-1] = -100, -100, -100
    return {"input_ids": ids, "labels": labels}


@functools.cache
def tiny(kind):
    torch.manual_seed(0)
    if kind == "dense":
        return transformers.LlamaForCausalLM(llama(2, 16, 4, 2, 32, 32))
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


@functools.cache
def planner_of(kind):
    return Planner(tiny(kind), text_batch(), FOUR, None, {})


def choice_of(planner, strategy):
    return planner.choice(strategy, *planner.simulate(strategy, planner.cluster))


def assert_equals_one_device(choice, module, batch, loss_of):
    """Runs the printed code, which has no optimiser, and returns the collectives that it ran."""
    reference, scope = copy.deepcopy(module), {"model": copy.deepcopy(module)}
    expected = loss_of(reference)
    expected.backward()
    exec(choice.code("simulated"), scope)
    with sl.record() as log:
        loss = scope["train_step"](batch)
    torch.testing.assert_close(loss, expected.detach())
    for ours, theirs in zip(scope["model"].parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full(), theirs.grad)
    return log.collectives


@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_the_choices_for_a_tiny_model_equal_one_device(kind):
    batch = text_batch()
    choices = sl.search(tiny(kind), batch, FOUR, optimizer=None, tries=4)
    assert [choice.seconds for choice in choices] == sorted(choice.seconds for choice in choices)
    assert len(choices) == 4 and not any(isinstance(weight, sl.Sharded) for weight in tiny(kind).parameters())
    for choice in choices:
        assert_equals_one_device(choice, tiny(kind), batch, lambda model: model(**batch).loss)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        ("dense", Strategy(dp=2, cp=2, fsdp=("dp", "cp"), remat="selective", microbatches=2, sums_once=False)),
        ("dense", Strategy(dp=2, tp=2, fsdp=("dp",), sequence_parallel=True, overlap_chunks=4, microbatches=2)),
        ("dense", Strategy(pp=2, tp=2, remat="full", microbatches=8)),
        ("mixture", Strategy(ep=2, tp=2, fsdp=("ep",), regather_weights=False, microbatches=2)),
        ("mixture", Strategy(pp=2, ep=2, microbatches=2)),
    ],
    ids=["cp", "tp", "pp", "ep", "pp and ep"],
)
def test_the_code_for_each_axis_equals_one_device_and_is_the_step_that_was_planned(kind, strategy):
    choice, batch = choice_of(planner_of(kind), strategy), text_batch()
    ran = assert_equals_one_device(choice, tiny(kind), batch, lambda model: model(**batch).loss)
    if strategy.pp == 1:
        planned = choice.plan()
        assert collections.Counter((c.kind, c.axes) for c in ran) == collections.Counter(
            (c.kind, c.axes) for c in planned.collectives
        )
        assert planned.simulate(FOUR, None).seconds == pytest.approx(choice.seconds)


def test_a_few_layers_give_the_figures_of_the_full_plan_and_respect_the_bounds():
    model, batch = on_meta(llama(8, 2048, 16, 8, 8192, 32000), 32, 2048)
    cluster = sl.Cluster("H100", 2, 4, network_bandwidth=5e9)
    strategies = [
        # The network falls behind, and only the end of the step waits for it.
        Strategy(dp=8),
        Strategy(dp=4, tp=2, fsdp=("dp",), remat="full", microbatches=4),
        Strategy(pp=2, dp=4, fsdp=("dp",), remat="full", microbatches=4),
    ]
    planner = Planner(model, batch, cluster, "adam", MIXED)
    assert len(planner.workload.layers.kept) == 4
    for strategy in strategies:
        choice, bounds = choice_of(planner, strategy), planner.estimator.estimate(strategy, cluster)
        full = choice.plan().simulate(cluster)
        assert choice.seconds == pytest.approx(full.seconds, rel=0.03)
        assert choice.peak_bytes == pytest.approx(full.peak_bytes, rel=0.03)
        assert bounds.least_seconds <= full.seconds and bounds.least_bytes <= full.peak_bytes


def test_the_first_choice_is_no_slower_than_a_published_layout():
    model, batch = on_meta(llama(32, 4096, 32, 8, 14336, 128256), 8, 32768)
    cluster = sl.Cluster("H100", memory=95 * 2**30)
    run = {"pp": 1, "dp": 8, "cp": 1, "tp": 1, "activation_checkpointing": "full"}
    best = sl.search(model, batch, cluster, tries=3, **MIXED)[0]
    assert best.reserved_bytes <= cluster.memory
    assert best.seconds <= checks.published_step(run, model, batch, cluster, MIXED).seconds


class Regressor(nn.Module):
    def __init__(self, loss, middle=nn.GELU):
        super().__init__()
        self.up, self.middle, self.down, self.loss = nn.Linear(8, 16), middle(), nn.Linear(16, 8), loss

    def forward(self, x, scale, y):
        return self.loss(self.down(self.middle(self.up(x * scale))), y)


ROWS = (torch.randn(8, 8), 0.5, torch.randn(8, 8))


@pytest.mark.parametrize(
    ("module", "reduction"),
    [
        (Regressor(F.mse_loss), "mean"),
        (Regressor(lambda out, y: (out, 0.5 * (out - y).abs().sum())), "sum"),
        (Regressor(lambda out, y: {"hidden": out}), "mean"),
        (Regressor(lambda out, y: (out - y).abs().sum() / len(y)), None),
        (Regressor(lambda out, y: F.mse_loss(out, y).sqrt()), None),
        (Regressor(lambda out, y: (out @ y.T).logsumexp(1).mean()), None),
        (Regressor(lambda out, y: (out / out.square().mean()).mean()), None),
        (Regressor(F.mse_loss, lambda: nn.BatchNorm1d(16)), None),
        (Regressor(lambda out, y: (out - y).square().sum(1).mean()), "mean"),
        (Regressor(lambda out, y: (out - y).square().mean(0).sum()), None),
        (Regressor(lambda out, y: (out - y).square().sum(0).mean()), None),
        (Regressor(lambda out, y: ((out - y).square() / len(y)).sum()), None),
        (Regressor(lambda out, y: ((out - y).square() / torch.tensor(len(y))).sum()), None),
        (Regressor(lambda out, y: F.mse_loss(out[y > 0], y[y > 0])), None),
        (Regressor(lambda out, y: (out.square() / (y > 0).sum().item()).sum()), None),
        (Regressor(lambda out, y: F.mse_loss(out, y) + (out.abs().mean() if (y > 2).any() else 0)), None),
        (Regressor(lambda out, y: (out.square().mean(1) * 0.9 ** torch.arange(len(y))).mean()), None),
        (Regressor(lambda out, y: (out.square() * 0.9 ** torch.arange(8)).mean()), "mean"),
        (Regressor(lambda out, y: (out[::2] - out[1::2]).sigmoid().mean()), None),
        (Regressor(lambda out, y: out[:1].square().mean()), None),
    ],
)
def test_a_batch_is_cut_only_if_its_microbatches_add_up_to_its_loss(module, reduction):
    planner = Planner(module, ROWS, FOUR, None, {})
    loss = planner.workload.loss
    assert loss.reduction == reduction
    assert max(s.microbatches for s in planner.strategies(FOUR, {"dp": 4})) == (2 if reduction else 1)
    if reduction:
        choice = choice_of(planner, Strategy(dp=2, tp=2, microbatches=4))
        assert_equals_one_device(choice, module, ROWS, lambda model: loss.of(model(*ROWS)))
        short = (ROWS[0][:3], ROWS[1], ROWS[2][:3])
        assert_equals_one_device(choice, module, short, lambda model: loss.of(model(*short)))


def test_a_padding_mask_does_not_keep_a_batch_from_being_cut():
    batch = text_batch()
    batch["attention_mask"] = (batch["labels"] != -100).long().sort(descending=True).values
    assert find_loss(tiny("dense"), GlobalBatch(tiny("dense"), batch)).reduction == Labels("labels", -100, 1)


def test_several_named_scalars_are_refused_unless_one_is_the_loss():
    module = Regressor(lambda out, y: {"recon": F.mse_loss(out, y), "total": out.abs().mean()})
    with pytest.raises(sl.ShardTypeError, match=r"several scalars with a gradient: \['recon'\], \['total'\]"):
        sl.search(module, ROWS, FOUR)


class Pooling(nn.Module):
    def __init__(self, every):
        super().__init__()
        self.every, self.layers = every, nn.ModuleList(nn.Linear(512, 512) for _ in range(12))

    def forward(self, x):
        for number, layer in enumerate(self.layers, 1):
            x = layer(x).relu()[:, :: 1 if number % self.every else 2]
        return x.square().mean()


@pytest.mark.parametrize(("every", "is_shortened"), [(5, False), (99, True)])
def test_a_few_layers_stand_for_all_only_if_forward_treats_them_alike(every, is_shortened):
    with torch.device("meta"):
        planner = Planner(Pooling(every), (torch.empty(8, 4096, 512),), FOUR, "adam", {})
    choice = choice_of(planner, Strategy(dp=4))
    assert bool(planner.workload.layers.shortened) == is_shortened
    assert choice.seconds == pytest.approx(choice.plan().simulate(FOUR).seconds, rel=0.03)


def test_a_tied_weight_is_sent_once_however_many_layers_a_stage_has():
    config = llama(8, 1024, 8, 8, 4096, 32000)
    config.tie_word_embeddings = True
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config), torch.zeros(8, 1024, dtype=torch.int64)
    planner = Planner(model, {"input_ids": ids, "labels": ids}, FOUR, "adam", {})
    choice = choice_of(planner, Strategy(pp=4, microbatches=4))
    assert choice.seconds == pytest.approx(choice.plan().simulate(FOUR).seconds, rel=0.03)


def test_an_encoder_decoder_has_two_lists_of_layers_and_counts_every_label():
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=9, num_heads=2)
    config.decoder_start_token_id = 0
    with torch.device("meta"):
        model = transformers.T5ForConditionalGeneration(config)
    layers = Layers(model)
    assert [(stack.start, stack.count, stack.dropped) for stack in layers.shortened] == [(1, 8, 4)] * 2
    assert layers.twin("decoder.block.8.layer.0") == "decoder.block.2.layer.0"
    config.num_layers = config.num_decoder_layers = 1
    model = transformers.T5ForConditionalGeneration(config)
    assert find_loss(model, GlobalBatch(model, text_batch())).reduction == Labels("labels", -100, 0)


def test_layers_that_alternate_are_dropped_in_pairs():
    wide, narrow = (lambda n=n: nn.Sequential(nn.Linear(4, n), nn.Linear(n, 4)) for n in (8, 2))
    layers = Layers(
        nn.Sequential(nn.Linear(2, 4), *(make() for _ in range(6) for make in (wide, narrow)), nn.Linear(4, 1))
    )
    assert layers.kept == ["0", "1", "2", "3", "4", "5", "6", "13"]
    assert layers.stand_ins == ["0", "1", "2", *["3", "4"] * 4, "5", "6", "13"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))

    def forward(self, x):
        for index in range(8):
            x = self.layers[index](x).tanh()
        return x.square().mean()


def test_a_module_that_needs_all_its_layers_is_planned_whole_and_the_same_each_time():
    first, again = (sl.search(Counting(), ROWS[:1], FOUR, mesh={"pp": 1}, tries=2) for _ in range(2))
    assert repr(first) == repr(again) and list(map(str, first)) == list(map(str, again))
    assert first[0].seconds == pytest.approx(first[0].plan().simulate(FOUR).seconds)


def test_chunks_that_gain_nothing_are_not_chosen():
    free = FOUR.replace(launch=0.0, latency=0.0, node_latency=0.0, node_bandwidth=1e15, memory_bandwidth=1e18)
    choices = sl.search(Regressor(F.mse_loss), ROWS, free, mesh={"tp": 4}, tries=8)
    assert choices and not any("overlap_chunks" in choice.options for choice in choices)


def test_when_nothing_fits_it_says_by_how_much_and_names_a_cluster_that_does():
    with torch.device("meta"):
        model, batch = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16))), (torch.empty(64, 4096),)
    cluster = sl.Cluster("H100", 1, 2, memory=2**30)
    with pytest.raises(sl.ShardTypeError, match=r"(?s)Nothing fits.*1\.\d GiB too much.*would fit on 4 nodes"):
        sl.search(model, batch, cluster)
    assert sl.search(model, batch, cluster.replace(nodes=4), tries=1)[0].reserved_bytes <= cluster.memory


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster": "H100"}, "takes a Cluster"),
        ({"module": len}, "takes an nn.Module"),
        ({"batch": ROWS[0]}, "must be a dict"),
        ({"batch": (0.5,)}, "no tensor with rows"),
        ({"batch": (ROWS[0], 0.5, [ROWS[2]])}, "holds tensors with rows inside a list"),
        ({"cluster": sl.Cluster("H100", 1, 7), "mesh": {"tp": 1}}, "(?s)can split a batch of 8 rows.*has 7"),
        ({"mesh": {"ep": 2}}, "(?s)ep=2 does not suit.*ep may be 1"),
        ({"mesh": {"dp": 4, "tp": 2}}, "No mesh with dp=4 tp=2 has 4 ranks"),
        ({"mesh": {"tensor": 2}}, "has no axis 'tensor'"),
        ({"cluster": FOUR.replace(memory=80)}, "(?s)memory is only 80.*counts bytes"),
        ({"tries": 0}, "tries must be"),
        ({"fsdp": "dp"}, "chooses fsdp itself"),
        ({"optimizer": "lion"}, "optimizer must be"),
        ({"param_dtype": "bf16"}, "param_dtype"),
        ({"module": Regressor(F.mse_loss).requires_grad_(False)}, "No result of Regressor has a gradient"),
    ],
)
def test_bad_input_is_explained(changes, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.search(**{"module": Regressor(F.mse_loss), "batch": ROWS, "cluster": FOUR} | changes)


def test_names_stay_text_in_code_and_html():
    odd = {'a"\n\\<b>': ("\u2028",), "long": ["x" * 60] * 2}
    assert eval(literal(odd)) == odd
    cluster = sl.Cluster(**attrs.asdict(FOUR) | {"gpu": "<script>"})
    choices = sl.search(Regressor(F.mse_loss), ROWS, cluster, tries=1)
    assert "&lt;script&gt;" in choices._repr_html_() and "&lt;dp: S(0)&gt;" in choices[0]._repr_html_()


def test_a_terminal_is_shown_the_progress(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    sl.search(Regressor(F.mse_loss), ROWS, FOUR, tries=2)
    assert "Planning" in terminal.getvalue() and "0/2" in terminal.getvalue()
