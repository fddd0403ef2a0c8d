"""DeepSeek-V3 from transformers, as it is, under pipeline, data, context, tensor and expert parallelism at once."""

import copy

import pytest
import torch
import transformers

import shardlang as sl
from tests.hf.test_experts import FIELDS, HEADS, SIZES
from tests.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore:The plan's style 'mla_kv_a_proj'")
ROWS = dict.fromkeys(("input_ids", "labels"), "<dp: S(0), ep: S(0), cp: S(1)>")


def parallel(model, mesh, **options):
    """One call serves every mesh, since an axis that the mesh lacks is dropped."""
    return sl.parallelize(
        model, sl.types_from_tp_plan(model), ROWS, ("dp", "cp", "ep"), mesh, **{"pipeline": "pp", **options}
    )


def trained(model, device, schedule="1f1b"):
    optimizer, generator = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), torch.Generator().manual_seed(1)
    step = sl.accumulate(lambda ids: model(input_ids=ids, labels=ids).loss / 2, schedule)
    losses = []
    for _ in range(2):
        losses += step(torch.randint(32, (2, 4, 8), generator=generator, device="cpu").to(device).unbind())
        sl.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses, [p.detach().full() if isinstance(p, sl.Sharded) else p.detach() for p in model.parameters()]


def check_training(kind, shape, schedule="1f1b", **options):
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(**SIZES, **HEADS, **FIELDS["deepseek_v3"], initializer_range=0.3)
    mesh, reference = getattr(sl.Mesh, kind)(shape), transformers.DeepseekV3ForCausalLM(config)
    found = trained(parallel(copy.deepcopy(reference), mesh, **options), mesh.device, schedule)
    torch.testing.assert_close(found, trained(reference.to(mesh.device), mesh.device))


@pytest.fixture(scope="module")
def eight_ranks():
    with Ranks(8) as pool:
        yield pool


@pytest.mark.parametrize(
    ("axes", "schedule"),
    [("pp dp ep", "1f1b"), ("pp cp tp", "gpipe"), ("ep tp pp", "zero-bubble"), ("dp cp ep", "1f1b")],
)
def test_it_trains_on_eight_real_ranks_as_on_one_device(eight_ranks, axes, schedule):
    eight_ranks.run(check_training, "distributed", dict.fromkeys(axes.split(), 2), schedule, timeout=300)


def test_it_trains_on_all_five_axes_in_the_simulator():
    check_training("simulated", dict.fromkeys(("pp", "dp", "ep", "cp", "tp"), 2), remat={"model.layers.*": "full"})


def test_the_full_model_is_planned_on_2048_ranks_without_memory():
    with torch.device("meta"):
        model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(use_cache=False))
    weights = sum(p.numel() for p in model.parameters())
    options = {"param_dtype": torch.bfloat16, "remat": {"model.layers.*": "full"}}
    parallel(model, sl.Mesh.abstract({"pp": 16, "dp": 2, "ep": 64}), **options)
    ids = torch.zeros(128, 4096, dtype=torch.int64)
    plan = sl.accumulate(lambda ids: model(input_ids=ids, labels=ids).loss).plan([ids] * 32)
    assert round(weights / 1e9) == 671 and all(shard.is_meta for p in model.parameters() for shard in p.shards)
    assert not plan.fallbacks and plan.redundancy == pytest.approx(1, abs=0.01) and plan.peak_bytes < 40 * 2**30
    assert {c.bytes for c in plan.collectives if c.kind == "send"} == {4096 * 7168 * 2}
    assert not any(".experts." in c.reason and "ep" in c.axes for c in plan.collectives)
