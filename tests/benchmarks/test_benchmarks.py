"""The benchmarks measure what they say, and their peers are right. Nothing here depends on a time."""

import argparse

import attrs
import pytest
import torch

import shardlang as sl
from shardlang.passes.pipeline import PASSES
from tests.benchmarks import (
    boundary,
    call,
    compiled,
    data_parallel,
    experts,
    harness,
    optimizer,
    passes,
    peers,
    simulator,
    step,
)
from tests.benchmarks.__main__ import PAGE, RUNS, caption, with_table
from tests.benchmarks.work import Contender, check, make_work
from tests.memory import peak_memory
from tests.ranks import Ranks


def test_contenders_take_turns_and_the_order_rotates():
    order = []
    steps = {name: lambda name=name: order.append(name) for name in "abc"}
    times = harness.interleave(steps, argparse.Namespace(device="cpu", clock="cpu", rounds=3, turn=0, seconds=0))
    assert "".join(order[-9:]) == "abcbcacab"
    assert [len(seconds) for seconds in times.values()] == [3, 3, 3]


def test_ratios_are_taken_within_each_round():
    assert harness.ratio([2, 30, 400], [1, 10, 100]) == [2.5, 3, 3.5]


def test_peak_memory_counts_what_lives_at_once_and_a_view_as_nothing():
    kept = torch.zeros(100, dtype=torch.uint8)

    def allocate():
        for _ in range(3):
            torch.zeros(1000, dtype=torch.uint8).view(10, 100)
        kept.add_(1)

    assert peak_memory(allocate) == 1100


def test_the_check_names_a_contender_with_a_wrong_gradient():
    reference = peers.one_device(make_work(64, "cpu"))
    *right, last = reference.results()
    with pytest.raises(AssertionError, match="skewed differs from one device in gradient 36"):
        check({"skewed": Contender(None, lambda: [*right, last * 1.01])}, reference)


def test_a_table_holds_ratios_with_their_quartiles():
    got = harness.Figures({"a": [0.001, 0.01, 0.1], "b": [0.002, 0.03, 0.4]}, {"a": 4, "b": 3})
    table = harness.table(
        ["width", "a", "b", "memory"], [[1024, got.duration("a"), got.time("b", "a"), got.memory("b", "a")]]
    )
    assert (
        table == "| width | a | b | memory |\n|---|---|---|---|\n| 1,024 | 10 ms | 3.00 (2.50\N{EN DASH}3.50) | 0.75 |"
    )


@pytest.mark.parametrize("run", RUNS)
def test_a_new_table_replaces_only_its_own_on_the_page(run):
    page = PAGE.read_text("utf-8")
    before, _, rest = page.partition(caption(run))
    after = rest.partition("\n\n")[2]
    assert with_table(page, run, "| new |\n") == f"{before}{caption(run)}| new |\n\n{after}"


def test_every_pass_has_a_benchmark():
    assert {run.__name__ for run in PASSES} == passes.CASES.keys()


def narrow(name):
    return attrs.evolve(passes.CASES[name], width=64)


@pytest.mark.parametrize("name", passes.CASES)
def test_a_pass_changes_the_step_that_it_is_measured_on(name):
    def graph(without):
        loss, inputs = passes.planned(narrow(name), sl.Mesh.simulated(narrow(name).mesh), without)
        return repr(loss.plan(*inputs).graph.nodes)

    unchanged, changed = graph(None) == graph("no such pass"), graph(None) != graph(name)
    assert unchanged and changed


@pytest.mark.parametrize("name", passes.CASES)
def test_a_step_equals_one_device_with_and_without_a_pass(name):
    case = narrow(name)
    mesh = sl.Mesh.simulated(case.mesh)
    entries = {f"without {left}": passes.with_shardlang(*passes.planned(case, mesh, left)) for left in (name, None)}
    check(entries, passes.on_one_device(case, "cpu"))


def test_the_simulated_contenders_equal_one_device():
    check(*simulator.contenders("cpu", 64))


def check_contenders(build, shape, *settings):
    """Each must equal one device, and send through the process groups of the one mesh."""
    entries, reference = build("cpu", 64, *settings)
    check(entries, reference)
    groups = sl.Mesh.distributed(shape).device_mesh.get_all_groups()
    for name, entry in entries.items():
        before = [group._get_sequence_number_for_group() for group in groups]
        entry.step()
        assert all(group._get_sequence_number_for_group() > calls for group, calls in zip(groups, before)), name


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.cpu_only("it builds its contenders on the CPU")
def test_the_tensor_parallel_contenders_equal_one_device_and_share_a_group(ranks, sequence_parallel):
    ranks.run(check_contenders, step.contenders, {"tp": 4}, sequence_parallel)


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.cpu_only("it builds its contenders on the CPU")
def test_the_data_parallel_contenders_equal_one_device_and_share_a_group(ranks, fsdp):
    ranks.run(check_contenders, data_parallel.contenders, {"dp": 4}, fsdp)


def check_compiled():
    """Inductor would take minutes. The benchmark checks its kernels in each run."""
    with torch.compiler.set_stance(force_backend="aot_eager"):
        check(*compiled.contenders("cpu", 64))


def check_experts():
    figures, counted = experts.measure(argparse.Namespace(device="cpu", rounds=0), 64)
    assert len(set(counted.values())) == 1 and counted[experts.OURS][1] == 1
    assert figures.peaks[experts.OURS] == min(figures.peaks.values())


def test_the_compiled_contenders_equal_one_device():
    with Ranks(2) as pool:
        pool.run(check_compiled)


def test_routing_equals_one_device_with_the_bytes_of_its_peers_and_no_more_memory():
    with Ranks(2) as pool:
        pool.run(check_experts)


@pytest.mark.parametrize("benchmark", [call, boundary])
def test_a_benchmark_of_one_tensor_passes_its_own_check_and_prints_the_columns_of_the_page(benchmark, capsys):
    benchmark.main(["--rounds", "2", "--seconds", "0", "--turn", "0", "--clock", "wall"])
    header = capsys.readouterr().out.splitlines()[0]
    assert caption(benchmark.__name__.rpartition(".")[2]) + header + "\n" in PAGE.read_text("utf-8")


@pytest.mark.parametrize("form", optimizer.FORMS)
def test_the_optimisers_contenders_take_the_same_step(form):
    with harness.fake_ranks(2):
        found = optimizer.optimizers(sl.Mesh.distributed({"tp": 2}), 4, optimizer.FORMS[form], count=2)
    assert [len(each.state) for each in found.values()] == [2, 2, 2]
