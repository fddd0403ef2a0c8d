"""Which lines count as the same point of a program. `here()` stands for a collective, and ends the program."""

import contextlib
import inspect
import multiprocessing
import runpy
import sys

import pytest

from shardlang.communication.call_stacks import divergence, users_stack


def here():
    raise StopIteration(users_stack())


def stacks(program):
    def stack(rank):
        with pytest.raises(StopIteration) as caught:
            program(rank)
        return caught.value.value

    return [stack(rank) for rank in range(2)]


def on_the_first(rank):
    if rank != 0:
        return
    here()


def on_the_others(rank):
    if rank > 0:
        here()


def two_ifs(rank):
    if rank == 0:
        here()
    if rank != 0:
        here()


def two_helpers(rank):
    on_the_first(rank)
    on_the_others(rank)


def a_return_inside_with(rank):
    if rank:
        with contextlib.nullcontext():
            return here()
    return here()


def a_return_in_else(rank):
    if rank == 0:
        pass
    else:
        return here()
    return here()


def an_exit(rank):
    if rank:
        here()
        sys.exit()
    here()


def a_match(rank):
    match rank:
        case 0:
            here()
        case _:
            here()


@pytest.mark.parametrize("program", [two_ifs, two_helpers, a_return_inside_with, a_return_in_else, an_exit, a_match])
def test_lines_under_opposite_conditions_are_one_point(program):
    a, b = stacks(program)
    assert a != b and divergence(a, b) is None and divergence(b, a) is None


def alone(rank):
    if rank == 0:
        here()
    here()


def alone_in_a_helper(rank):
    on_the_first(rank)
    here()


def alone_before_another_condition(rank, step=0):
    if rank == 0 and step % 10 == 0:
        here()
    if step % 10 == 0:
        here()


def alone_at_the_end_of_a_loop(rank):
    for _ in range(2):
        if rank != 0:
            continue
        here()
    here()


@pytest.mark.parametrize(
    "program", [alone, alone_in_a_helper, alone_before_another_condition, alone_at_the_end_of_a_loop]
)
def test_a_line_that_one_rank_runs_alone_is_found(program):
    a, b = stacks(program)
    mine, theirs = divergence(a, b)
    assert program.__code__.co_firstlineno < mine.line < theirs.line
    elsewhere = [(f"/another/machine{file}", function, line) for file, function, line in a]
    assert divergence(b, elsewhere) == (theirs, mine)


@pytest.mark.parametrize("text", ["", "def half_written(", "\n\n" + inspect.getsource(two_ifs)])
def test_editing_a_running_program_does_not_stop_it(text, tmp_path):
    (file := tmp_path / "train.py").write_text(inspect.getsource(two_ifs))
    program = runpy.run_path(str(file), {"here": here})["two_ifs"]
    file.write_text(text)
    assert divergence(*stacks(program)) is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_rank_is_not_at_the_line_that_forked_it():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def rank():
        theirs.send(users_stack())

    (child := context.Process(target=rank, daemon=True)).start()
    rank()
    child.join(60)
    assert child.exitcode == 0 and divergence(ours.recv(), ours.recv()) is None
