"""A cluster is named loosely, checked strictly, and prints as code. Its links follow from where ranks lie."""

import math
import pickle

import pytest

import shardlang as sl
from shardlang.language.mesh_shape import MeshShape
from shardlang.simulation.cluster import Cluster
from shardlang.simulation.links import NETWORK, NODE, collective_seconds, send_seconds

OWN = {"memory": 2**30, "flops": 1e12, "memory_bandwidth": 1e11}
NO_LATENCY = {"latency": 0, "node_latency": 0, "network_latency": 0}
LINKS = Cluster("H100", 16, node_bandwidth=100, network_bandwidth=10, link_efficiency=1, **NO_LATENCY)


@pytest.mark.parametrize("name", [" h100 ", "NVIDIA H100 80GB HBM3", "h100_sxm", "H100-SXM5-80GB"])
def test_a_name_may_be_typed_loosely(name):
    assert Cluster(name, nodes=2) == Cluster("H100", 2, 8)


def test_a_keyword_overrides_one_figure_and_float32_follows_flops():
    usual, slower = Cluster("A100"), Cluster("A100", flops=156e12, memory=10)
    assert (slower.memory, slower.memory_bandwidth) == (10, usual.memory_bandwidth)
    assert slower.float32_flops == pytest.approx(usual.float32_flops / 2)
    assert usual.replace(nodes=4).gpus == 32


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Cluster("H10"), "not one of those known by name(.|\n)*nearest are 'H100'"),
        (lambda: Cluster("TPU", memory=1e9), "give sl.Cluster its memory, flops, memory_bandwidth"),
        (lambda: Cluster(16), "starts with the name of a GPU"),
        (lambda: Cluster("H100", nodes=0), "nodes must be a positive whole number, but is 0"),
        (lambda: Cluster("H100", gpus_per_node=2.5), "gpus_per_node must be"),
        (lambda: Cluster("H100", nodes=True), "nodes must be"),
        (lambda: Cluster("H100", flops=-1), "flops must be a positive number of operations a second"),
        (lambda: Cluster("H100", flops=None), "flops must be"),
        (lambda: Cluster("H100", memory="80GB"), "memory must be a positive number of bytes"),
        (lambda: Cluster("H100", network_bandwidth=math.nan), "network_bandwidth must be"),
        (lambda: Cluster("H100", latency=math.inf), "latency must be"),
        (lambda: Cluster("H100", matmul_efficiency=70), "at most 1"),
        (lambda: Cluster("H100", network_bandwith=1), "nearest are 'network_bandwidth'"),
        (lambda: Cluster("H100").replace(gpu="A100"), "new sl.Cluster"),
        (lambda: Cluster.measure("tpu"), "device to measure must be 'cpu'"),
        (lambda: Cluster.measure(gpus_per_node=3), "must divide the number of ranks"),
    ],
)
def test_nonsense_is_refused(make, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        make()


@pytest.mark.parametrize(
    "cluster",
    [LINKS, Cluster("a100", flops=1e14 / 3), Cluster("H100").replace(flops=5e14), Cluster("mine", 2, 4, **OWN)],
)
def test_a_cluster_is_plain_data_that_prints_as_code(cluster):
    assert eval(repr(cluster)) == cluster == pickle.loads(pickle.dumps(cluster))


@pytest.mark.parametrize(
    ("sizes", "kind", "axis", "expected"),
    [
        ({"dp": 16, "tp": 8}, "all_gather", "tp", (NODE, 1000 / 100)),
        ({"dp": 16, "tp": 8}, "all_gather", "dp", (NETWORK, 1000 / 10)),
        ({"dp": 32, "tp": 4}, "all_reduce", "dp", (NETWORK, 1000 / 20)),
        ({"dp": 128}, "reduce_scatter", "dp", (NETWORK, 1000 / 80)),
        ({"tp": 8, "dp": 16}, "all_gather", "tp", (NETWORK, 1000 / 10)),
        # The second group has two ranks on the first node, and four on the next.
        ({"dp": 2, "tp": 6}, "all_gather", "tp", (NETWORK, 1000 / 20)),
        ({"ep": 16}, "all_to_all", "ep", (NETWORK, 1000 * 8 / 15 / 10)),
        ({"cp": 16}, "ppermute", "cp", (NETWORK, 1000 / 10)),
    ],
)
def test_a_group_has_the_cards_of_its_ranks_on_a_node(sizes, kind, axis, expected):
    link, seconds = collective_seconds(LINKS, MeshShape.of(sizes), kind, [axis], 1000)
    assert (link, seconds) == (expected[0], pytest.approx(expected[1]))


def test_latency_grows_with_a_ring_and_with_the_depth_of_a_tree():
    cluster, mesh = LINKS.replace(latency=100, network_latency=1), MeshShape.of({"dp": 16, "tp": 8})
    assert collective_seconds(cluster, mesh, "all_gather", ["dp"], 0)[1] == 100 + 15
    assert collective_seconds(cluster, mesh, "all_reduce", ["dp"], 0)[1] == 100 + 2 * 4


def test_a_send_takes_the_slowest_link_of_its_axis():
    mesh = MeshShape.of({"pp": 4, "dp": 1, "tp": 8})
    assert [send_seconds(LINKS, mesh, axis, 1000) for axis in mesh.axes] == [100, 0, 10]


def test_a_link_that_is_needed_must_have_a_bandwidth():
    cluster, mesh = Cluster("mine", 2, 4, node_bandwidth=1e9, **OWN), MeshShape.of({"dp": 2, "tp": 4})
    assert send_seconds(cluster, mesh, "tp", 1000) > 0
    with pytest.raises(sl.ShardTypeError, match="between nodes, but the cluster has no network_bandwidth"):
        send_seconds(cluster, mesh, "dp", 1000)
