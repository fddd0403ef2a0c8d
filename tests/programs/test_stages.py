"""Random programs with stages have one device's values and gradients, as plain calls and as pipelines."""

import functools

from hypothesis import given, settings

from tests.programs import generator, stages
from tests.programs.test_promise import NO_SHRINKING, SEEDS, expect_right


def test_a_random_program_with_stages_keeps_the_promise(ranks):
    pipelined = []

    @settings(max_examples=8, phases=NO_SHRINKING)
    @given(SEEDS)
    def sample(meshes, seed):
        program = generator.generate(seed, meshes)
        expect_right(program, lambda program: pipelined.append(stages.hold(program, ranks)))

    for meshes in (stages.CALLS, stages.PIPELINES):
        functools.partial(sample, meshes)()
    assert sum(pipelined) >= 3
