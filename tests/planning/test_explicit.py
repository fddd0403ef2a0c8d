import re

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 1, "tp": 2})


@pytest.mark.parametrize(
    ("op", "types", "collective"),
    [
        (lambda a, b: a @ b, ("tp: S(0)", "tp: S(1)"), "forward all_gather over 'tp'"),
        (lambda a, b: a * b[0], ("tp: S(0)", ""), "backward all_reduce over 'tp'"),
        (lambda a, b: a + b, ("tp: P", "tp: S(1)"), "forward reduce_scatter over 'tp'"),
        (lambda a, b: torch.add(a, b), ("dp: P", ""), "forward all_reduce over 'dp'"),
        (lambda a, b: a.softmax(0), ("tp: S(0)", ""), "forward all_reduce over 'tp'"),
    ],
)
def test_an_unasked_collective_is_refused_with_a_fix_that_type_checks(op, types, collective):
    args = [sl.shard(randn(4, 4), type, MESH) for type in types]
    with pytest.raises(sl.ShardTypeError, match=collective) as error:
        sl.shard_fn(op, collectives="explicit")(*args)
    fixes = dict(re.findall(r'For operand (\d) of \w+, pass sl.reshard\(\.\.\., "(.*)"\)', str(error.value)))
    assert fixes

    @sl.shard_fn(collectives="explicit")
    def fixed(a, b):
        return op(sl.reshard(a, fixes.get("1", "")), sl.reshard(b, fixes.get("2", "")))

    torch.testing.assert_close(fixed(*args).full(), op(randn(4, 4), randn(4, 4)))


def test_a_pending_result_must_be_declared():
    x = sl.shard(randn(4), "tp: S(0)", MESH)
    with pytest.raises(sl.ShardTypeError, match='Declare the result "<tp: I>"'):
        sl.shard_fn(lambda x: x.sum(), collectives="explicit")(x)
    assert sl.shard_fn(lambda x: x.sum(), collectives="explicit", out_types="<tp: I>")(x).type["tp"].kind == "I"


def test_collectives_in_a_signature_are_asked_for():
    @sl.shard_fn(collectives="explicit")
    def mlp(x: "tp: R", w1: "tp: S(0)", w2: "tp: S(1)") -> "tp: I":
        return F.linear(F.linear(x, w1).relu(), w2)

    with MESH:
        assert (
            len(mlp.plan(randn(2, 4), *sl.shard([randn(4, 4), randn(4, 4)], ["tp: S(0)", "tp: S(1)"])).collectives) == 2
        )


def test_a_cast_without_a_gradient_needs_no_asking():
    x = sl.shard(randn(4, 4), "tp: S(0)", MESH)
    assert not sl.shard_fn(lambda x, w: x * w, collectives="explicit").plan(x, torch.ones(4)).collectives
