"""`parallelize(pipeline=...)` puts each layer on one stage, and the module stays the module."""

import copy
import pickle

import pytest
import torch
from torch import nn

import shardlang as sl
from tests.pipelines import models
from tests.pipelines.models import TENSOR_PARALLEL, on, pair, stack, tokens

ROWS = {"tokens": "<dp: S(0)>", "labels": "<dp: S(0)>"}


def stages(model):
    return [block.up.weight.type["pp"].stage for block in model.blocks]


@pytest.mark.parametrize(
    ("ranks", "pipeline", "expected"),
    [
        (2, "pp", [0, 0, 0, 1, 1, 1]),
        (3, " PP ", [0, 0, 1, 1, 2, 2]),
        (2, {"pp": 6}, [0, 1, 2, 3, 4, 5]),
        (2, {"pp": ["blocks.5"]}, [0, 0, 0, 0, 0, 1]),
        (3, {"pp": "blocks.1, head"}, [0, 1, 1, 1, 1, 1]),
        (2, {"pp": ("blocks",)}, [1] * 6),
        (1, {"pp": ["blocks.2"]}, [0] * 6),
    ],
)
def test_layers_are_balanced_or_cut_where_the_user_says(ranks, pipeline, expected):
    reference, model = pair(stack(6, 32), sl.Mesh.simulated({"pp": ranks}), pipeline=pipeline)
    assert stages(model) == expected and model.head.weight is model.embed.weight
    models.assert_same_step(model, reference, lambda model, x: model(x, x), tokens((2, 3), (2, 3)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pipeline": 2}, "names one mesh axis"),
        ({"pipeline": {"pp": [3]}}, "names one mesh axis"),
        ({"pipeline": {"pp": 2, "dp": 2}}, "names one mesh axis"),
        ({"pipeline": {"pp": ["block.2"]}}, "(?s)no submodule of Stack.*The nearest are"),
        ({"pipeline": {"pp": ["blocks.1", "blocks.2"]}}, "makes 3 stages, and each of the 2 ranks"),
        ({"pipeline": {"pp": ["blocks.3", "blocks.1", "head"]}}, "does not come later"),
        ({"pipeline": {"pp": 0}}, "makes 0 stages"),
        ({"pipeline": {"pp": 1000}}, "only 17 submodules with parameters"),
        ({"pipeline": "pp", "fsdp": "pp"}, "Both pipeline and fsdp"),
        ({"pipeline": "dp", "inputs": ROWS}, "Both pipeline and inputs"),
    ],
)
def test_a_bad_pipeline_is_refused_before_any_weight_moves(options, words):
    model = stack()
    with pytest.raises(sl.ShardTypeError, match=words):
        sl.parallelize(model, mesh=sl.Mesh.simulated({"pp": 2, "dp": 2}), **options)
    assert not any(isinstance(p, sl.Sharded) for p in model.parameters())


def test_an_axis_that_the_mesh_lacks_is_dropped():
    _, model = pair(stack(), sl.Mesh.simulated({"dp": 2}), pipeline="pp")
    assert sl.plan(model, *tokens((2, 3))).dropped == ("pp",)


def check_plain_call(mesh):
    mesh = on(mesh, {"pp": 2, "dp": 2})
    reference, model = pair(stack(4), mesh, pipeline="pp", fsdp="dp", inputs=ROWS, remat={"": "full"})
    for place, coords in enumerate(mesh.backend.coords):
        held = {name for name, p in model.named_parameters() if p.shards[place].untyped_storage().nbytes()}
        own = ("embed", "blocks.0", "blocks.1") if coords["pp"] == 0 else ("blocks.2", "blocks.3")
        assert held == {name for name, _ in model.named_parameters() if name.startswith(own)}
    x = tokens((4, 5))[0].to(mesh.device)
    logits, loss = model(x), model(x, x)
    assert logits.type == sl.Type("<pp: At(1), dp: S(0)>") and type(loss) is torch.Tensor
    torch.testing.assert_close((logits.full(), loss), (reference(x), reference(x, x)))
    (loss + logits.square().mean()).backward()
    (reference(x, x) + reference(x).square().mean()).backward()
    models.assert_same_gradients(model, reference)


def test_a_stage_holds_only_its_own_weights_and_a_plain_call_runs_them_in_turn(on_four):
    on_four(check_plain_call)


def test_a_plan_of_a_plain_call_counts_the_stage_that_holds_and_does_the_most():
    x = tokens((8, 16))[0]
    whole, staged = (sl.plan(pair(stack(8, 64), sl.Mesh.abstract({"pp": n}), pipeline="pp")[1], x, x) for n in (1, 4))
    assert 0.25 < staged.peak_bytes / whole.peak_bytes < 0.35 and 0.25 < staged.flops / whole.flops < 0.3
    assert staged.redundancy == 1 and staged.code.count("layer_norm(") == 2
    assert [c.kind for c in staged.collectives if c.phase == "forward"] == ["send"] * 7 + ["broadcast"]


class OutOfOrder(nn.Module):
    """As in OPT and BART, what runs last is registered first, and the reverse."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4, 4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.first = nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x).tanh()
        return self.last(x).sum()


def test_a_weight_that_is_registered_out_of_order_goes_to_the_data():
    reference, model = pair(OutOfOrder().double(), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    batches = list(torch.randn(2, 64, 4, dtype=torch.float64))
    models.assert_same_step(model, reference, lambda model, x: model(x), batches)
    assert [stage.code.count("linear(") for stage in sl.accumulate(model).plan(batches).stages] == [3, 3]


OPTIMIZERS = {
    "adamw": lambda p: torch.optim.AdamW(p, 0.01),
    "foreach": lambda p: torch.optim.AdamW(p, 0.01, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.01),
    "muon": lambda p: sl.Muon([x for x in p if x.ndim == 2], 0.01),
}


def train(model, optimizer, steps=2):
    for batch in tokens(*[(4, 5)] * steps):
        model.zero_grad()
        sl.accumulate(lambda x: model(x, x))(batch.to(model.embed.weight.device).chunk(2))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return norm.item(), {name: p.full() if isinstance(p, sl.Sharded) else p for name, p in model.named_parameters()}


def check_optimizers(mesh):
    for name, make in OPTIMIZERS.items():
        both = pair(stack(2), on(mesh, {"pp": 2, "dp": 2}), pipeline="pp", fsdp="dp", inputs=ROWS)
        expected, found = (train(model, make(list(model.parameters()))) for model in both)
        tolerance = 1e-3 if name == "muon" else 1e-8
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{name}: {text}")  # noqa: B023


def test_optimisers_and_clipping_follow_the_stages(on_four):
    on_four(check_optimizers)


def check_resumed(mesh, folder):
    def make(shape, **options):
        _, model = pair(stack(4), on(mesh, shape), **options)
        model.blocks[3].register_buffer("count", sl.shard(torch.tensor(0.0), "<pp: At(1)>", on(mesh, shape)))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    model, optimizer = make({"pp": 4}, pipeline="pp")
    train(model, optimizer)
    model.blocks[3].count += 7
    sl.save_checkpoint(folder, model, optimizer)
    expected = train(model, optimizer, 1)
    for shape, options in [
        ({"pp": 2, "tp": 2}, {"pipeline": "pp", "types": TENSOR_PARALLEL}),
        ({"dp": 4}, {"fsdp": "dp"}),
    ]:
        resumed, optimizer = make(shape, **options)
        sl.load_checkpoint(folder, resumed, optimizer)
        torch.testing.assert_close(train(resumed, optimizer, 1), expected)
        assert resumed.blocks[3].count.full().item() == 7
    other, _ = make({"pp": 4}, pipeline={"pp": ["blocks.0", "blocks.1", "blocks.2"]})
    other.load_state_dict(model.state_dict())
    torch.testing.assert_close({name: p.full() for name, p in other.named_parameters()}, expected[1], rtol=0, atol=0)


def test_a_checkpoint_of_four_stages_resumes_on_two_or_none(on_four, tmp_path):
    on_four(check_resumed, tmp_path)


def test_a_copy_a_pickle_and_a_new_layout_keep_working():
    reference, model = pair(stack(4), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    moved = sl.parallelize(copy.deepcopy(model), mesh=sl.Mesh.simulated({"dp": 2}), fsdp="dp")
    x = tokens((2, 3))[0]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), moved):
        torch.testing.assert_close(other(x, x), reference(x, x))
        assert other is moved or stages(other) == stages(model)


def test_a_model_from_the_meta_device_is_initialised_as_without_stages():
    def initialised(shape, **options):
        with torch.device("meta"):
            model = models.Stack()
        sl.parallelize(model, mesh=sl.Mesh.simulated(shape), **options)
        model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
        return [p.full() for p in model.parameters()]

    torch.testing.assert_close(initialised({"pp": 2}, pipeline="pp"), initialised({"dp": 2}, fsdp="dp"), rtol=0, atol=0)
