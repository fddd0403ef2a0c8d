"""Types as people type them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl


@pytest.mark.parametrize(
    "text",
    [
        "<dp:V,tp:S(0)>",
        "  < dp : V ,\ttp : S ( 0 ) >  ",
        "<DP: v, Tp: s(0)>",
        "<\n  dp: V,\r\n  tp: S(0),\n>",
        "dp: V\ntp: S(0)",
        "dp: V, tp: S(0)",
        "{dp: V, tp: S(0)}",
        "<dp: Varying, tp: Shard(0)>",
        "<dp: Varying(), tp: Shard(dim=0)>",
        "<tp: S(0), dp: V>",
        "<dp: V, tp: S(0, blocks=1)>",
        "\ufeff<dp\uff1a V,\u00a0tp: S(+0)>",
    ],
)
def test_a_type_as_people_type_it_equals_the_tidy_form(text):
    assert sl.Type(text) == sl.Type("<dp: V, tp: S(0)>")


def test_long_names_mean_their_letters():
    assert str(sl.Type("a: Invariant, b: REPLICATED, c: partial, d: *")) == "<a: I, b: R, c: P, d: *>"


def test_blocks_are_kept_in_lowest_terms():
    assert str(sl.Type("<a: S(0, blocks=(8, 2, 2)), b: S(1, blocks=[5, 5,])>")) == (
        "<a: S(0, blocks=(4, 1, 1)), b: S(1, blocks=2)>"
    )


def test_order_matters_only_between_axes_that_split_one_dimension():
    assert sl.Type("<tp: S(0), dp: S(0)>") != sl.Type("<dp: S(0), tp: S(0)>")
    assert hash(sl.Type("<tp: S(1), dp: S(0)>")) == hash(sl.Type("<dp: S(0), tp: S(1)>"))


@pytest.mark.parametrize(
    ("text", "spot", "advice"),
    [
        ("<tp: S>", ">", "S(0)"),
        ("<tp: S(a)>", "a)>", "S(0)"),
        ("<tp: S(0.5)>", ".5)>", "S(0)"),
        ("<tp: S(0), TP: R>", "TP: R>", "one placement"),
        ("<tp: Q>", "Q>", "I, R, P, V"),
        ("<tp: R(0)>", "0)>", "write R"),
        ("<tp: Replicate>", "Replicate>", "Write I"),
        ("<tp S(0)>", "S(0)>", "<dp: V, tp: S(0)>"),
        ("<dp: V tp: R>", "tp: R>", "<dp: V, tp: S(0)>"),
        ("<tp: S(0)", "", "'>'"),
        ("<tp: S(0, blocks=0)>", "0)>", "blocks=3"),
        ("<tp: S(0, blocks=99999999999)>", "99999999999)>", "65,536"),
        ("<tp: S(0, 3)>", "3)>", "blocks=3"),
    ],
)
def test_a_bad_type_is_pointed_at_and_the_right_spelling_shown(text, spot, advice):
    with pytest.raises(sl.ShardTypeError) as error:
        sl.Type(text)
    *_, shown, caret, _ = lines = str(error.value).splitlines()
    assert shown[caret.index("^") :] == spot
    assert advice in lines[0] + lines[-1]
    assert "test_parser.py" in lines[1]


def test_a_type_past_the_length_limit_is_refused():
    with pytest.raises(sl.ShardTypeError, match="the limit is 4,096"):
        sl.Type("<tp: R>" + " " * 10**7)


FRAGMENTS = [*"<>{}()[],:=*-+ \n0139", "dp", "tp", "S", "S(0)", "R", "V", "blocks", "blocks=", "Shard", "dim", "é", "ß"]
ENTRIES = st.from_regex(r"[a-cA-C]: ?([IRPV*]|S\(-?[0-3](, blocks=([1-4]|\([1-9](, [1-9]){0,3}\)))?\))", fullmatch=True)


@settings(max_examples=1000)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS)).map("".join) | st.lists(ENTRIES, max_size=3).map(", ".join))
def test_any_text_prints_back_to_an_equal_type_or_is_refused(text):
    try:
        parsed = sl.Type(text)
    except sl.ShardTypeError:
        return
    assert sl.Type(str(parsed)) == parsed
    assert str(sl.Type(str(parsed))) == str(parsed)
