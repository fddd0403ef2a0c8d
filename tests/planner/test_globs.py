"""Globs match exactly the names that they stand for."""

import hypothesis.strategies as st
from hypothesis import given, settings

from shardlang.modules.patterns import matching
from shardlang.planner.globs import as_globs

NAMES = [f"layers.{i}.{part}.weight" for i in range(3) for part in ("up", "down", "inner.up")]


def test_repeated_layers_share_a_glob():
    wanted = {name: "row" for name in NAMES if "down" in name}
    assert as_globs(wanted, NAMES) == {"layers.*.down.weight": "row"}


def test_a_star_that_would_cross_a_dot_into_another_weight_is_not_used():
    wanted = {f"layers.{i}.up.weight": "column" for i in range(3)}
    assert as_globs(wanted, NAMES) == wanted


def test_an_index_that_tells_weights_apart_is_kept():
    names = [f"layers.{i}.mlp.{j}.weight" for i in range(2) for j in (0, 2)]
    wanted = {name: name[-8] for name in names}
    assert as_globs(wanted, names) == {"layers.*.mlp.0.weight": "0", "layers.*.mlp.2.weight": "2"}


def test_only_the_outermost_submodules_count():
    assert as_globs({"h.0": 1, "h.1": 1}, ["", "h.0", "h.0.mlp", "h.1", "h.1.mlp"]) == {"h.*": 1}


PATHS = st.lists(st.sampled_from(["0", "1", "10", "a", "b[0]", "*"]), min_size=1, max_size=3).map(".".join)


@settings(max_examples=100, deadline=None)
@given(st.dictionaries(PATHS.map("{}.w".format), st.sampled_from([None, "x", "y"]), max_size=10))
def test_globs_give_each_name_its_setting_and_no_other_name_any(names):
    wanted = {name: setting for name, setting in names.items() if setting}
    globs = as_globs(wanted, names)
    assert {name: setting for glob, setting in globs.items() for name in matching(glob, names)} == wanted
