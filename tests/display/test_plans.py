"""A plan's picture and text put each collective beside the line that caused it."""

import re

import attrs
import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from shardlang.display.reasons import merged
from shardlang.display.units import byte_size
from shardlang.examples import llama
from tests.display.reading import Page

MESH = sl.Mesh.simulated({"tp": 4})


@sl.shard_fn
def mlp(x: "<tp: I, ep: I>", w1: "<tp: S(0)>", w2: "<tp: S(1)>") -> "<tp: I>":
    h = F.gelu(F.linear(x, w1))
    return F.linear(h, w2)


@torch.library.custom_op("display_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


mystery.register_fake(torch.empty_like)


@pytest.fixture(scope="module")
def plan():
    x, w1, w2 = (torch.zeros(shape, requires_grad=True) for shape in [(8, 16), (64, 16), (16, 64)])
    return mlp.plan(x, sl.shard(w1, "<tp: S(0)>", MESH), sl.shard(w2, "<tp: S(1)>", MESH))


def test_each_line_has_its_type_and_its_own_collectives(plan):
    page = Page(plan)
    first, second = page.row("h = F.gelu"), page.row("return F.linear")
    assert "float32[8, 64] tp: S(1)" in first and "all_reduce768 B\N{NABLA} input of linear: P \u2192 I" in first
    assert "float32[8, 16] tp: I" in second and "all_reduce768 Bresult of mlp()" in second
    assert 'def mlp(x: "<tp: I, ep: I>"' in page.text and "768 B forward, 768 B backward in 2 calls" in page.text


def test_the_text_says_the_same(plan):
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]
    at = lines.index(f"{plan.collectives[0].source} return F.linear(h, w2)")
    assert lines[at + 1 : at + 3] == [
        "= float32[8, 16] <tp: I>",
        "forward all_reduce tp 768 B result of mlp(): <tp: P> to <tp: I>",
    ]
    assert "tp 2 768 B 768 B" in lines and str(plan).isascii()


def test_both_forms_give_the_peak_memory(plan):
    assert plan.peak_bytes > 2 * 2 * 1024  # A rank's two weights, and their gradients.
    assert f"{byte_size(plan.peak_bytes)}peak memory" in Page(plan).text
    assert str(plan).endswith(f"Peak memory of a rank: {byte_size(plan.peak_bytes)}")


def test_fallbacks_and_dropped_axes_come_before_the_source(plan):
    gathered = sl.shard_fn(lambda x: mystery(x)).plan(sl.shard(torch.zeros(8), "<tp: S(0)>", MESH))
    for text in (str(gathered), Page(gathered).text):
        assert text.index(f"Gathered for want of a rule: {gathered.fallbacks[0]}") < text.index("lambda x")
    for text in (str(plan), Page(plan).text):
        assert text.index("Dropped, because the mesh lacks them: ep") < text.index("F.gelu")


def test_the_users_text_stays_text():
    def hostile(weights: "<tp: I>"):
        return weights["<img src=x>"] * 2  # </td><script>alert("&amp;")</script>

    hostile.__name__ = "<u>"
    page = Page(sl.shard_fn(hostile).plan({"<img src=x>": sl.shard(torch.zeros(8), "<tp: S(0)>", MESH)}))
    assert {element["tag"] for element in page.elements} <= {"div", "span", "b", "table", "tr", "td"}
    assert '</td><script>alert("&amp;")</script>' in page.text and "<u>()" in page.text
    assert "argument weights['<img src=x>']" in page.text


def test_a_function_with_no_source_lists_its_ops():
    plan = sl.shard_fn(eval("lambda x: x.exp().sum()")).plan(sl.shard(torch.zeros(8), "<tp: S(0)>", MESH))
    assert "# exp, sum" in str(plan) and "all_reduce" in Page(plan).row("# exp, sum")


def llama_plan(layers):
    mesh, config = sl.Mesh.abstract({"dp": 512, "tp": 8}), attrs.evolve(llama.LLAMA_70B, layers=layers)
    params = sl.shard(llama.init(config, device="meta"), llama.storage_types(config), mesh)
    tokens = sl.shard(torch.zeros(512, 8192, dtype=torch.long, device="meta"), llama.BATCH, mesh)
    return llama.loss.plan(params, tokens, tokens, config)


def test_80_layers_take_no_more_room_than_4_and_lose_no_collective():
    small, large = llama_plan(4), llama_plan(80)
    assert len(str(large).splitlines()) <= len(str(small).splitlines()) + 10 < 120
    assert len(Page(large).html) < 1.2 * len(Page(small).html) < 120_000
    assert "\N{MULTIPLICATION SIGN}80" in Page(large).row("x = x + mlp(")
    traffic = [t for function in large._listing.functions for line in function.lines for t in line.traffic]
    assert sum(t.count for t in traffic) == len(large.collectives)
    assert sum(t.bytes for t in traffic) == sum(c.bytes for c in large.collectives)
    assert byte_size(sum(c.bytes for c in large.collectives)) in Page(large).text


def test_reasons_that_differ_in_a_layer_or_a_name_merge():
    reasons = [f"argument w[{layer}].{name} of f(): x" for layer in range(3) for name in "qk"]
    others = ["argument b[7] of g(): x", "operand 1 of add", "operand 2 of add"]
    assert merged([*reasons, *others]) == ["argument w[*].{q, k} of f(): x", *others]
    weights = [f"the weight {layer}.mlp.{name}.weight" for layer in range(3) for name in ("up", "down")]
    assert merged(weights) == ["the weight *.mlp.{up, down}.weight"]
    assert merged(["the weight a.b", "the weight a.b.c", "the weight a"]) == ["the weight a.b, a.b.c, a"]


def test_backward_gives_the_types_of_the_gradient():
    w = sl.shard(torch.zeros(8, requires_grad=True), "<tp: S(0)>", MESH)
    text = str(sl.shard_fn(lambda w: sl.reshard(w, "<tp: R>")).plan(w))
    assert "sl.reshard: <tp: S(0)> to <tp: R>" in text and "gradient of sl.reshard: <tp: P> to <tp: S(0)>" in text


def test_a_statement_of_several_lines_stays_whole_under_its_loop():
    @sl.shard_fn
    def stack(x, w):
        for _ in range(3):
            x = F.linear(
                x.relu(),
                w,
            )
        return x

    plan = stack.plan(torch.zeros(4, 8), sl.shard(torch.zeros(8, 8), "<tp: S(0)>", MESH))
    page = Page(plan)
    assert "x = F.linear(\n    x.relu(),\n    w,\n)" in page.row("all_gather \N{MULTIPLICATION SIGN}2")
    for text in (page.text, str(plan)):
        assert text.index("for _ in range(3):") < text.index("x.relu(),") < text.index("float32")


def test_a_line_with_many_results_and_reasons_is_cut_short():
    params = {f"w{n}": sl.shard(torch.zeros(4 * n), "<tp: S(0)>", MESH) for n in range(1, 200)}
    plan = sl.shard_fn(lambda params: [sl.reshard(w, "<tp: I>") * 2 for w in params.values()]).plan(params)
    assert len(str(plan).splitlines()) < 25 and "and 196 more" in str(plan) and "and 196 more" in Page(plan).text


def test_a_line_shows_each_of_its_results_and_no_intermediate():
    def helper(x):
        return x[0]

    @sl.shard_fn
    def both(x):
        a, b = x.amax(1), x.sum(1, keepdim=True)
        return helper(a * b).sum()

    page = Page(both.plan(sl.shard(torch.zeros(8, 4), "<tp: S(0)>", MESH)))
    assert re.findall(r"float32\[.*?\]", page.row("a, b =")) == ["float32[8]", "float32[8, 1]"]
    assert re.findall(r"float32\[.*?\]", page.row("return helper")) == ["float32[]"]


class Block(torch.nn.Module):
    def forward(self, hidden: "<tp: I>", mask: torch.Tensor | None = None, positions: torch.Tensor | None = None, n=10):
        return hidden * 2


def test_a_method_has_its_class_and_a_long_header_keeps_only_its_types():
    page = Page(sl.shard_fn(Block().forward).plan(sl.shard(torch.zeros(8), "<tp: S(0)>", MESH)))
    assert 'def Block.forward(self, hidden: "<tp: I>", mask, positions, n):' in page.text
    assert "all_gather" in page.row("# its arguments")


def test_buckets_and_repeated_gathers_say_what_they_are():
    @sl.shard_fn
    def two(x: "<tp: S(0)>", first: "<tp: R>", second: "<tp: R>"):
        return x @ first @ second

    plan = two.plan(*sl.shard([torch.zeros(8, 8, requires_grad=True) for _ in range(3)], "<tp: S(0)>", MESH))
    bucket = "argument first of two() + 1 more in a bucket"
    assert f"gradient of {bucket}: <tp: P> to <tp: S(0)>" in str(plan)
    assert f"gathered again: {bucket}: S(0) \u2192 R" in Page(plan).row("# its arguments")
