"""A simulated step agrees with arithmetic done by hand, and with the plan's own collectives."""

import itertools
import math
import pickle
import xml.etree.ElementTree as ET

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardlang as sl
from shardlang.display.timeline import Span, Timeline
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.step import graph_cost

WIDTH, LAYERS, ROWS = 512, 4, 256
WEIGHTS = 4 * WIDTH * WIDTH * 2 * LAYERS
FREE = dict.fromkeys(["flops", "memory_bandwidth", "node_bandwidth", "network_bandwidth"], math.inf)
FREE |= dict.fromkeys(["latency", "node_latency", "network_latency", "launch"], 0)
FREE |= dict.fromkeys(["matmul_efficiency", "attention_efficiency", "memory_efficiency", "link_efficiency"], 1)
TP = {"*.up.weight": "<tp: S(0)>", "*.down.weight": "<tp: S(1)>"}
LAYOUTS = {
    "data parallel": ({"dp": 4}, {}),
    "fully sharded": ({"dp": 4}, {"fsdp": "dp", "bucket_mb": 1}),
    "tensor parallel": ({"tp": 2}, {"types": TP}),
    "in chunks": ({"tp": 2}, {"types": TP, "overlap_chunks": 2}),
    "checkpointed": ({"dp": 2, "tp": 2}, {"types": TP, "fsdp": "dp", "remat": {"[0-9]": "full"}}),
    "selective, compiled": (
        {"dp": 2, "tp": 2},
        {"types": TP, "fsdp": "dp", "remat": {"[0-9]": "selective"}, "compile": True},
    ),
}


def only(**figures):
    """A cluster on which nothing else takes time."""
    return Cluster("made up", **{"memory": 2**40, **FREE, **figures})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, WIDTH, False)

    def forward(self, x):
        return x + self.down(F.silu(self.up(x)).square())


def plan_of(sizes, microbatches=None, rows=ROWS, **options):
    with torch.device("meta"):
        model, x = nn.Sequential(*(Block() for _ in range(LAYERS))), torch.empty(rows, WIDTH)
    with sl.Mesh.abstract(sizes):
        sl.parallelize(model, inputs={"input": "<dp: S(0)>"}, **options)
        return sl.accumulate(lambda x: model(x).sum()).plan([x] * microbatches) if microbatches else sl.plan(model, x)


def plan_of_function(function, *shapes, **options):
    with sl.Mesh.abstract({"dp": 1}):
        tensors = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        return sl.shard_fn(function, **options).plan(*tensors)


@pytest.mark.parametrize("microbatches", [None, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_runs_the_plans_collectives_and_products(layout, microbatches):
    sizes, options = LAYOUTS[layout]
    plan = plan_of(sizes, microbatches, **options)
    found = plan.simulate(only(flops=1e9, node_bandwidth=1e7), None)
    sent = [span for span in found.timeline.spans if span.kind == "collective"]
    assert [span.label for span in sent] == [f"{c.kind} over {','.join(c.axes)}" for c in plan.collectives] != []
    assert [span.end - span.start for span in sent] == pytest.approx([c.bytes / 1e7 for c in plan.collectives])
    assert found.time.compute == pytest.approx(plan.flops / 1e9)
    assert found.seconds == pytest.approx(found.timeline.seconds)
    assert found.peak_bytes == plan.peak_bytes and min(attrs.astuple(found.memory)) >= 0
    for spans in found.timeline.lanes.values():
        assert all(before.end <= after.start + 1e-9 for before, after in itertools.pairwise(spans))


@pytest.mark.parametrize("layout", ["fully sharded", "tensor parallel", "in chunks"])
def test_only_overlap_hides_communication(layout):
    sizes, options = LAYOUTS[layout]
    cluster, plain = only(flops=1e9, node_bandwidth=1e8), plan_of(sizes, overlap=False, **options)
    assert plain.simulate(cluster).time.communication == pytest.approx(plain.estimate(1e8))
    assert 0 < plan_of(sizes, **options).simulate(cluster).time.communication < 0.7 * plain.estimate(1e8)


def test_microbatches_share_one_overlapped_sum_and_one_optimiser_step():
    cluster = only(flops=1e9, node_bandwidth=1e8, memory_bandwidth=1e12)
    one, four = (plan_of({"dp": 4}, count, bucket_mb=1).simulate(cluster).time for count in (1, 4))
    assert four.compute == pytest.approx(4 * one.compute, rel=0.01)
    assert four.optimizer == one.optimizer == pytest.approx(7 * WEIGHTS / 1e12)
    assert 0 < four.communication < 0.3 * (1.5 * WEIGHTS / 1e8)


def test_a_later_microbatch_runs_beside_the_gradients_of_the_earlier_ones():
    one, two = (plan_of({"dp": 1}, count, rows=8192).simulate(only()).memory for count in (1, 2))
    assert two.gradients >= WEIGHTS > 4 * one.gradients and two.activations == one.activations


def test_a_weight_that_two_calls_use_is_counted_once():
    with sl.Mesh.abstract({"dp": 2}):
        layer = sl.parallelize(nn.Linear(WIDTH, WIDTH, False, device="meta"))
        plan = sl.accumulate(lambda x: layer(layer(x)).sum()).plan([torch.empty(2, WIDTH, device="meta")])
    memory = plan.simulate(only()).memory
    assert (memory.weights, memory.optimizer) == (4 * WIDTH**2, 8 * WIDTH**2)


@pytest.mark.parametrize(
    ("optimizer", "copies"), [("adam", 2), (" AdamW ", 2), ("foreach_adam", 3), ("momentum", 1), ("sgd", 0), (None, 0)]
)
def test_an_optimiser_holds_copies_of_a_ranks_shards(optimizer, copies):
    memory = plan_of({"dp": 1}, rows=1).simulate(only(), optimizer).memory
    assert (memory.weights, memory.gradients, memory.optimizer) == (WEIGHTS, WEIGHTS, copies * WEIGHTS)


def test_sharding_divides_weights_and_state_and_adds_buffers():
    memory = plan_of({"dp": 4}, fsdp="dp").simulate(only()).memory
    assert (memory.weights, memory.optimizer) == (WEIGHTS / 4, WEIGHTS / 2) and memory.buffers >= 4 * WIDTH**2


def test_only_trained_weights_have_state():
    def state(function, *trained):
        with sl.Mesh.abstract({"dp": 1}):
            tensors = [torch.empty(8, 8, device="meta", requires_grad=flag) for flag in trained]
            return sl.shard_fn(function).plan(*tensors).simulate(only()).memory.optimizer / (2 * 4 * 64)

    assert state(lambda x, a, b: x @ a @ b, True, True, False) == 1
    assert state(lambda x, a, b: b @ (a @ x), False, True, True) == 2
    assert state(lambda x, a, b: x @ a @ b, False, False, False) == 0


def test_it_fits_if_the_reserved_bytes_do():
    plan = plan_of({"dp": 1})
    peak = plan.simulate(only()).peak_bytes
    roomy, tight = (plan.simulate(only(memory=peak * share, reserve=0.25)) for share in (1.26, 1.24))
    assert roomy.fits and "so it fits" in str(roomy) and roomy.reserved_bytes == round(1.25 * peak)
    assert not tight.fits and "does not fit, by" in str(tight)


def test_compiling_fuses_elementwise_ops_and_saves_only_their_input():
    size, cluster = 4 * 1000, only(memory_bandwidth=1)
    eager, compiled = (plan_of_function(lambda x: x.sin().cos().sin(), 1000, compile=on) for on in (False, True))
    eager, compiled = (graph_cost(plan.graph, cluster, weights=()) for plan in (eager, compiled))
    assert (eager.forward.seconds, eager.saved.total) == (6 * size, 4 * size)
    assert (compiled.forward.seconds, compiled.backward.seconds, compiled.saved.total) == (2 * size, 3 * size, 2 * size)


def test_a_gpu_hides_launches_behind_long_kernels_and_a_cpu_does_not():
    graph = plan_of_function(lambda x: x.sin().cos().sin(), 1000).graph

    def seconds(**figures):
        return graph_cost(graph, only(memory_bandwidth=8000, **figures)).forward.seconds

    assert [seconds(launch=0.5), seconds(launch=2), seconds(launch=0.5, asynchronous=False)] == [3, 6, 4.5]


def test_16_bit_products_and_attention_have_rates_of_their_own():
    cluster = only(flops=8e9, float32_flops=1e9, attention_efficiency=0.5)
    half, full = (plan_of({"dp": 1}, param_dtype=dtype).simulate(cluster) for dtype in (torch.bfloat16, None))
    assert full.seconds == pytest.approx(8 * half.seconds)
    plan = plan_of_function(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), (1, 2, 64, 8))
    assert plan.simulate(cluster).seconds == pytest.approx(plan.flops / 0.5e9)


def test_a_graphs_cost_has_the_parts_of_its_simulation():
    sizes, options = LAYOUTS["checkpointed"]
    plan, cluster = plan_of(sizes, **options), Cluster("H100")
    cost, whole = graph_cost(plan.graph, cluster), plan.simulate(cluster, None)
    assert cost.forward.seconds + cost.backward.seconds == pytest.approx(whole.seconds, rel=0.05)
    assert cost.resident + cost.backward_peak == whole.memory and cost.trained == cost.resident.weights == WEIGHTS / 4
    # The input of each checkpoint, the result, and the whole batch, which is twice a rank's share.
    assert cost.saved.activations == (LAYERS + 1 + 2) * 4 * WIDTH * ROWS / 2
    assert cost.saved.total < cost.forward_peak.total
    assert graph_cost(plan.graph, cluster, accumulates=True).resident.gradients == WEIGHTS / 4


def test_an_op_whose_work_is_unknown_is_noted():
    @torch.library.custom_op("simulation_test::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    mystery.register_fake(torch.empty_like)
    (note,) = plan_of_function(lambda x: mystery(x.detach()), 8).simulate(only()).notes
    assert "test_step.py" in note and "mystery" in note
    assert plan_of({"dp": 2}).simulate(only()).notes == ()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((Cluster("H100"),), "has 12 ranks, but the cluster has 8 GPUs(.|\n)*nodes=2"),
        (("H100",), "simulated on a Cluster, but got 'H100'"),
        ((Cluster("H100", 2), "lion"), "must be 'adam'.* or None, but is 'lion'"),
        ((Cluster("H100", 2), torch.optim.Adam), "but is the object Adam"),
    ],
)
def test_nonsense_is_refused(args, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        plan_of({"dp": 12}).simulate(*args)


def test_a_result_is_plain_data_that_draws_itself_with_names_escaped():
    cluster = Cluster("<script>", memory=1e9, flops=1e12, memory_bandwidth=1e11, node_bandwidth=1e9)
    found = plan_of({"dp": 4}, fsdp="dp").simulate(cluster)
    assert pickle.loads(pickle.dumps(found)) == found
    page = ET.fromstring(found._repr_html_())
    assert "8 x <script>" in "".join(page.itertext()) and page.find(".//script") is None
    assert len(page.findall(".//rect")) == len(found.timeline.spans)
    assert all(word in str(found) for word in ("exposed communication", "buffers", "node link"))


def test_a_timeline_draws_several_lanes_and_gives_short_spans_their_share():
    busy = [Span("stage <0>", "forward" if i % 4 else "waiting", i, i + 1) for i in range(1920)]
    timeline = Timeline((*busy, Span("stage 1", "bubble", 0, 480), Span("stage 1", "backward", 480, 960)))
    first, second = (line.split("|")[1] for line in str(timeline).splitlines()[:2])
    assert (first.count("!"), first.count("F"), second) == (24, 72, "." * 24 + "B" * 24 + " " * 48)
    page = ET.fromstring(timeline._repr_html_())
    assert "stage <0>" in page.itertext() and 100 < len(page.findall(".//rect")) < 500
    assert str(Timeline(())) == "Nothing runs."
