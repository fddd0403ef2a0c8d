"""After any change to Python's state, a call equals the undecorated function, or is refused, or has warned."""

import sys
import types

import pytest
import torch

import shardlang as sl
from tests.cache.guards import changes

MESH = sl.Mesh.simulated({"dp": 2})
X = torch.tensor([1.0, 2.0])


class Program:
    """A row's source, run as a module of its own."""

    def __init__(self, request, monkeypatch):
        self.later = monkeypatch
        self.scope = {"__name__": "program", "library": self.library, "later": monkeypatch}
        self.scope["at_end"] = request.addfinalizer

    def library(self, name, source):
        module = types.ModuleType(name)
        module.__file__ = torch.__file__.replace("torch", name)
        exec(compile(source, module.__file__, "exec"), vars(module))
        self.later.setitem(sys.modules, name, module)
        return module

    def run(self, source):
        exec(source, self.scope)

    def start(self, source, factor):
        torch.manual_seed(0)
        self.run(f"{changes.PRELUDE}\n{source}\nplain = lambda x: x * ({factor})")
        self.plain, self.sharded = self.scope["plain"], sl.shard_fn(self.scope["plain"])

    def call(self):
        with MESH:
            return self.sharded(X).full()


@pytest.fixture
def program(request, monkeypatch):
    return Program(request, monkeypatch)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row", changes.SEEN)
def test_the_call_after_a_change_equals_the_undecorated_function(program, row):
    source, factor, change = changes.SEEN[row]
    program.start(source, factor)
    before = program.call()
    # A function that fills a cache of its own has changed what it reads, once.
    program.call()
    traces = program.sharded._traces
    torch.testing.assert_close([before, program.call()], [program.plain(X)] * 2)
    assert program.sharded._traces == traces
    program.run(change)
    after = program.call()
    torch.testing.assert_close(after, program.plain(X))
    assert not torch.equal(before, after)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row", changes.UNREAD)
def test_a_change_to_what_was_not_read_causes_no_new_trace(program, row):
    source, factor, change = changes.UNREAD[row]
    program.start(source, factor)
    program.call()
    program.run(change)
    torch.testing.assert_close(program.call(), program.plain(X))
    assert program.sharded._traces == 1


@pytest.mark.parametrize("row", changes.WARNED)
def test_state_that_cannot_be_guarded_is_named_in_one_warning(program, row):
    source, factor, state = changes.WARNED[row]
    program.start(source, factor)
    with pytest.warns(UserWarning, match=f"uses {state}") as caught, MESH:
        for size in (1, 2, 2):
            torch.testing.assert_close(program.sharded(X[:size]).full(), program.plain(X[:size]))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("row", changes.REFUSED)
def test_state_that_the_trace_would_use_up_is_refused(program, row):
    source, factor, message = changes.REFUSED[row]
    program.start(source, factor)
    with pytest.raises(sl.ShardTypeError, match=message):
        program.call()
