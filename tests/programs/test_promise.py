"""Random programs have one device's values and gradients."""

import collections
import random

import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang.language.layout import Layout, resolve
from tests.programs import generator, real_ranks
from tests.programs.faults import outcome, smallest
from tests.programs.program import Program
from tests.programs.promise import values
from tests.programs.writer import Writer

SEEDS = st.integers(0, 2**32)
# A smaller seed is no simpler a program, so `smallest` does the shrinking.
NO_SHRINKING = [Phase.generate]


def expect_right(program, test):
    kind = outcome(program, test)
    assume(kind != "refused")
    assert kind == "right", f"{kind}{smallest(program, test)!r}"


@settings(max_examples=60, phases=NO_SHRINKING)
@given(sl.testing.meshes(max_ranks=8), SEEDS)
def test_a_random_program_keeps_the_promise(mesh, seed):
    expect_right(generator.generate(seed, [mesh.shape]), Program.hold)


def test_the_simulator_real_ranks_and_the_plan_agree(ranks):
    ran = set()

    @settings(max_examples=14, phases=NO_SHRINKING)
    @given(SEEDS)
    def sample(seed):
        program = generator.generate(seed, real_ranks.MESHES)
        expect_right(program, lambda program: ran.update(real_ranks.agree(ranks, program)))

    sample()
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    assert ran >= {(kind, phase) for kind in kinds for phase in ("forward", "backward")}


def test_the_programs_have_every_feature_that_they_are_meant_to():
    features = ["checkpoint(", "@sl.shard_fn", "_(", "no_grad", "sl.reshard", "sl.reinterpret", "blocks=", "randn("]
    features += ["sl.all_reduce", "sl.all_gather", "sl.reduce_scatter", "sl.all_to_all", "sl.ppermute", "ragged"]
    features += [" if classes(", "sl.debug.print"]
    counts = collections.Counter()
    for program in map(generator.numbered, range(100)):
        counts.update(word for word in features if word in program.source + "ragged" * program.ragged)
    assert [word for word in features if counts[word] < 3] == []


@pytest.mark.parametrize("option", [*generator.SWITCHES, "bucket_mb", "overlap_chunks"])
def test_each_tuning_option_changes_the_code_of_some_of_the_programs(option):
    def code(program, setting):
        with sl.Mesh.simulated(program.mesh) as mesh:
            fn = sl.shard_fn(program.function(), **{**program.options, option: setting})
            return fn.plan(*values(mesh, program.arguments)).code

    on, off = {"bucket_mb": (25, 0), "overlap_chunks": (3, 1)}.get(option, (True, False))
    programs = (program for program in map(generator.numbered, range(100)) if not program.ragged)
    assert any(code(program, on) != code(program, off) for program in programs)


def test_a_program_prints_as_a_script_that_reproduces_it():
    program = generator.numbered(1)
    held = []
    script = repr(program).replace("\nhold(", "\nrecord(")
    exec(script, {"record": lambda function, *rest, **options: held.append((*rest, options))})
    assert held == [(program.mesh, program.arguments, program.rtol, program.later, program.options)]


def test_the_blocks_of_a_generated_type_fit_without_its_varying_axes():
    mesh = sl.Mesh.abstract({"dp": 2, "tp": 3, "cp": 2})
    writer, whole = Writer(random.Random(0), mesh, ["dp"], []), Layout.whole(mesh.backend.shape, 1)
    types = [sl.Type(writer.full_type([8], ["dp"])) for _ in range(2000)]
    assert sum("blocks" in str(resolve(type, whole, [8], "The value")) for type in types) > 100
