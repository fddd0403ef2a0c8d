"""Reading and writing by index never gathers the indexed tensor where its rows can stay put."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import agrees, randn
from tests.rules.moving import sent, summing

TABLE, ROWS = randn(10, 4), randn(5, 4)
PICKS, DISTINCT = torch.tensor([9, 0, 4, 4, 7]), torch.tensor([9, 0, 4, 5, 7])


def spread(index):
    return index[:, None].expand(-1, 4)


READS = {
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, spread(i)),
    "subscript": lambda x, i: x[i - 10],
}
WRITES = {
    "index_add": lambda x, i, rows: x.index_add(0, i, rows, alpha=2),
    "index_copy": lambda x, i, rows: x.index_copy(0, i, rows),
    "index_fill": lambda x, i, _: x.index_fill(0, i - 10, 3),
    "scatter": lambda x, i, rows: x.scatter(0, spread(i), rows),
    "scatter_add": lambda x, i, rows: x.scatter_add(0, spread(i), rows),
    "scatter_mean": lambda x, i, rows: x.scatter_reduce(0, spread(i), rows, "mean"),
    "index_put": lambda x, i, rows: x.index_put((i - 10,), rows),
    "accumulate": lambda x, i, rows: x.index_put((i,), rows, accumulate=True),
}


@pytest.mark.parametrize("name", READS)
def test_reading_split_rows_sends_only_those_that_were_asked_for(name):
    assert sent(READS[name], (TABLE, "S(0)"), (PICKS, "I")) == ("I", summing(5 * 4))
    assert sent(READS[name], (TABLE, "S(1)"), (PICKS, "I")) == ("S(1)", [])
    assert sent(READS[name], (TABLE, "I"), (PICKS, "S(0)")) == ("S(0)", [])


def test_counting_the_rows_of_a_split_batch_sends_nothing():
    labels = (torch.arange(10) % 4, "S(0)")
    assert sent(lambda x, labels: x[torch.arange(10), labels], (TABLE, "S(0)"), labels) == ("S(0)", [])
    assert sent(lambda x: (x > 0)[torch.arange(10)[:, None, None], torch.arange(4)], (TABLE, "S(0)")) == ("S(0)", [])


@pytest.mark.parametrize("type", ["a: S(0), b: S(1)", "b: S(0), a: S(0)", "a: S(1, blocks=2), b: P"])
@pytest.mark.parametrize(
    "index",
    [
        lambda rows: (rows, rows),
        lambda rows: (rows[:, None], rows),
        lambda rows: (rows.flip(0), rows),
        lambda rows: (rows, rows % 2),
        lambda rows: (slice(None), rows.view(2, 3)),
    ],
    ids=["diagonal", "grid", "reversed", "one", "folded"],
)
def test_indices_that_count_rows_or_nearly_do_are_right_over_two_axes(index, type):
    agrees(lambda x: x[index(torch.arange(6))], sl.Mesh.simulated({"a": 2, "b": 4}), (randn(6, 6, 2), type))


@pytest.mark.parametrize("placement", ["S(0)", "S(0, blocks=2)", "S(1)"])
@pytest.mark.parametrize("name", WRITES)
def test_writing_into_a_split_tensor_sends_nothing(name, placement):
    assert sent(WRITES[name], (TABLE, placement), (DISTINCT, "I"), (ROWS, "I")) == (placement, [])


@pytest.mark.parametrize("name", ["index_add", "scatter_add"])
def test_adding_split_rows_adds_the_base_once(name):
    assert sent(WRITES[name], (TABLE, "I"), (PICKS, "S(0)"), (ROWS, "S(0)"), ways=4) == ("I", summing(40, ways=4))


@pytest.mark.parametrize("name", [*READS, *WRITES])
def test_an_index_beyond_the_split_rows_raises(name):
    table = sl.shard(TABLE, "a: S(0)", sl.Mesh.simulated({"a": 2}))
    function, rows = {**READS, **WRITES}[name], [ROWS] * (name in WRITES)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        sl.shard_fn(function)(table, DISTINCT + 20, *rows)
    with pytest.raises((IndexError, RuntimeError, sl.ShardTypeError), match=r"out of|empty|zero"):
        sl.shard_fn(function)(sl.shard(TABLE[:0], "a: S(0)", table.mesh), DISTINCT, *rows)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_from_a_split_table_are_summed_before_they_are_sent(mode):
    def bags(table, index):
        return F.embedding_bag(index, table, torch.tensor([0, 3, 3]), mode=mode)

    assert sent(bags, (TABLE, "S(0)"), (PICKS, "I")) == ("I", summing(3 * 4))


def test_masked_scatter_gathers_at_most_the_mask():
    mask = (PICKS[:, None] > torch.arange(3, 7), "S(0)")
    assert sent(lambda x, m, rows: x.masked_scatter(m, rows), (ROWS, "S(0)"), mask, (TABLE, "I"))[0] == "S(0)"


@pytest.mark.parametrize("placement", ["S(0)", "S(1)", "S(0, blocks=2)"])
def test_a_triangle_is_cut_where_it_lies(placement):
    assert sent(lambda x: x.tril(1) + 2 * x.triu(-3), (TABLE, placement)) == (placement, [])
