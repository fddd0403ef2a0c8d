"""Convolution, pooling, padding and resampling. They split by batch and by channel; a window stays on one rank."""

from __future__ import annotations

from typing import Any

from shardlang.graph.per_rank import Extent
from shardlang.language.chunks import Splits
from shardlang.rules.batches import along, batched, in_last, packed
from shardlang.rules.factoring import Args, Assignment, Call, Factor, Factoring, keeps_groups
from shardlang.rules.table import aten, ops_named, rule_for

for _n in (1, 2, 3):
    batched(f"avg_pool{_n}d adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d", [_n], [_n])
    batched(f"max_pool{_n}d max_pool{_n}d_with_indices adaptive_max_pool{_n}d", [_n], [_n, _n])
    batched(f"max_pool{_n}d_with_indices_backward", [_n] * 3, [_n])
    batched(f"upsample_nearest{_n}d _upsample_nearest_exact{_n}d", [_n], [_n])
batched("upsample_linear1d", [1], [1])
batched("upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa", [2], [2])
batched("upsample_trilinear3d", [3], [3])
batched("pixel_shuffle pixel_unshuffle", [3], [3], linear=True)
batched("im2col", [3], [2], linear=True)
batched("col2im", [2], [3], linear=True)


@rule_for(aten.max_unpool2d, aten.max_unpool3d)
def unpool(call: Call) -> Factoring | None:
    own = len(call.args.output_size)
    return in_last(call, [own, own], [own], local=packed(call))


@rule_for(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_pool(call: Call) -> Factoring | None:
    own = len(call.args.kernel_size)
    return in_last(call, [own, 1], [own, own]) if call.x.ndim == own + 2 else in_last(call, [own + 1, 3], [own + 1] * 2)


@rule_for(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(call: Call) -> Factoring:
    return along(call, 1, linear=[call.x])


@rule_for(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(call: Call) -> Factoring:
    image, grid = call.operands
    points = range(grid.ndim - 2)
    return Factoring({image: ["n", "c", *[None] * len(points)], grid: ["n", *points, None]}, [["n", "c", *points]])


@rule_for(aten.pad, aten.constant_pad_nd)
@rule_for(*(op for n in (1, 2, 3) for op in ops_named(f"reflection_pad{n}d replication_pad{n}d")))
def pad(call: Call) -> Factoring:
    widths = call.get("pad", call.get("padding"))
    padded = [-1 - i // 2 for i, width in enumerate(widths) if width]
    return along(call, padded, linear=[] if call.get("value") else [call.x])


def _convolution_then_bias(a: Args) -> Any:
    if a.bias is None:
        return NotImplemented
    return aten.convolution(**{**vars(a), "bias": None}) + a.bias.reshape(-1, *[1] * (a.input.ndim - 2))


@rule_for(aten.convolution.default)
def convolution(call: Call) -> Factoring:
    a, count = call.args, call.x.ndim - 2

    def pointwise(d: int) -> bool:
        stride, padding = (values[d % len(values)] for values in (a.stride, a.padding))
        return a.weight.shape[2 + d] == stride == 1 and not padding and call.x.shape[2 + d] == call.out.shape[2 + d]

    space: list[Factor] = [d if pointwise(d) else None for d in range(count)]
    into, out = ("in", "out") if a.groups == 1 else ("group", "group")
    kernel = ["group", None] if a.groups > 1 else ["in", "out"] if a.transposed else ["out", "in"]
    factors = {a.input: ["n", into, *space], a.weight: [*kernel, *[None] * count]}
    factors |= {} if a.bias is None else {a.bias: [out]}
    result = ["n", out, *space]
    if a.groups == 1:
        return Factoring(factors, [result], weight=a.weight, when_split=[(["in"], _convolution_then_bias)])

    def arrange(splits: Assignment) -> list[list[Splits]] | None:
        depthwise = a.groups == call.x.shape[1] == call.out.shape[1]
        fits = depthwise or keeps_groups(splits.get("group", ()), a.groups)
        return [[splits.get(factor, ()) for factor in result]] if fits else None

    return Factoring(
        factors,
        [result],
        weight=a.weight,
        arrange=arrange,
        local=lambda solution: call.replace(groups=Extent(a.groups, solution.splits.get("group", ()))),
    )
