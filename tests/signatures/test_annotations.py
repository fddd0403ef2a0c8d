"""Every way of writing a signature."""

import dataclasses
import textwrap
from typing import Annotated, NamedTuple, Optional

import pytest
import torch
from torch import Tensor

import shardlang as sl

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})
ROWS = "<dp: I, tp: S(0)>"


def decorated(annotation, postponed):
    source = f"""
        def make():
            Alias = Annotated[Tensor, "<tp: S(0)>"]
            text = "<tp: S(0)>"
            @sl.shard_fn
            def f(x: {annotation}, n: int = 1, other: "torch.Tensor | None" = None, unknown: "Missing" = 0):
                return x * n
            return f
    """
    scope = {"sl": sl, "torch": torch, "Annotated": Annotated, "Tensor": Tensor, "Optional": Optional}
    exec("from __future__ import annotations\n" * postponed + textwrap.dedent(source), scope)
    return scope["make"]()


@pytest.mark.parametrize("postponed", [False, True])
@pytest.mark.parametrize(
    "annotation",
    [
        '"<tp: S(0)>"',
        '"tp: S(0)"',
        '"{tp: Shard(0)}"',
        'Annotated[Tensor, "<tp: S(0)>"]',
        'Annotated[torch.Tensor, "the input", "<tp: S(0)>"]',
        "\"Annotated[Tensor, '<tp: S(0)>']\"",
        'Optional[Annotated[Tensor, "<tp: S(0)>"]]',
        'Annotated[Tensor, "<tp: S(0)>"] | None',
        'sl.Type("<tp: S(0)>")',
        "Alias",
        "text",
    ],
)
def test_every_way_of_annotating_gives_the_type(annotation, postponed):
    with MESH:
        assert str(decorated(annotation, postponed)(torch.ones(4)).type) == ROWS


@pytest.mark.parametrize("postponed", [False, True])
@pytest.mark.parametrize("annotation", ['"<tp: S>"', '"S(0)"', '"V"', '"tp S(0)"', 'Annotated[Tensor, "tp: Q"]'])
def test_a_bad_annotation_is_refused_when_the_function_is_decorated(annotation, postponed):
    with pytest.raises(sl.ShardTypeError, match=r"Expected"):
        decorated(annotation, postponed)


@pytest.mark.parametrize(
    "result", [("tp: S(0)", None), tuple[Annotated[Tensor, "tp: S(0)"], Tensor], tuple["<tp: S(0)>", "<>"]]
)
def test_a_tuple_annotates_a_tuple_of_results(result):
    def f(x):
        return x, x

    f.__annotations__["return"] = result
    with MESH:
        assert [str(y.type["tp"]) for y in sl.shard_fn(f)(torch.ones(4))] == ["S(0)", "I"]


class Pair(NamedTuple):
    a: Tensor
    b: object


@dataclasses.dataclass(frozen=True)
class Box:
    inner: object
    label: str


def test_an_annotation_covers_every_tensor_of_a_pytree():
    @sl.shard_fn
    def f(tree: "tp: S(0)", *rest: "tp: S(0)", **named: "tp: S(0)"):
        return tree, rest, named

    x = torch.ones(4)
    with MESH:
        tree, rest, named = f({"k": [Pair(x, Box(x, "box")), None, 3]}, x, key=x)
    pair, nothing, number = tree["k"]
    assert {str(y.type) for y in (pair.a, pair.b.inner, rest[0], named["key"])} == {ROWS}
    assert (pair.b.label, nothing, number) == ("box", None, 3)


def test_in_types_and_out_types_are_pytree_prefixes():
    @sl.shard_fn(in_types=({"a": "tp: S(0)", "b": ["tp: R", None]}, None), out_types={"sum": "tp: P"})
    def f(tree, scale):
        return {"types": [str(sl.typeof(x)["tp"]) for x in (tree["a"], *tree["b"])], "sum": tree["a"].sum() * scale}

    x = torch.ones(4)
    with MESH:
        result = f({"a": x, "b": [x, x]}, scale=2)
    assert result["types"] == ["S(0)", "R", "I"]
    assert (str(result["sum"].type["tp"]), result["sum"].full()) == ("P", 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_types": ("", "", "")}, "in_types has 3 entries"),
        ({"in_types": {"y": ""}}, "in_types names 'y'"),
        ({"in_types": ({"b": ""},)}, r"The types for x name 'b', but it has only \['a'\]"),
        ({"in_types": ({"a": "tp: S(3)"},)}, r"argument x\['a'\] of f\(\) has shape \[4\]"),
        ({"in_types": (3,)}, "Expected a type, but got a int"),
        ({"out_types": ("", "")}, "result is a single value"),
        ({"collectives": "auto"}, "'insert' or 'explicit'"),
        ({"reduce_dtype": "float32"}, "floating-point dtype"),
    ],
)
def test_types_that_do_not_fit_the_function_are_refused(options, message):
    def f(x):
        return x["a"]

    with MESH, pytest.raises(sl.ShardTypeError, match=message):
        sl.shard_fn(f, **options)({"a": torch.ones(4)})


def test_a_method_can_be_a_shard_fn():
    class Scaler:
        scale = 3

        @sl.shard_fn
        def apply(self, x: "tp: S(0)") -> "tp: I":
            return x * self.scale

    with MESH:
        assert Scaler().apply(torch.ones(2)).full().tolist() == [3, 3]
        assert len(Scaler().apply.plan(torch.ones(2)).collectives) == 1
