"""Convolution, pooling and padding move nothing unless a window would cross ranks."""

import pytest
import torch.nn.functional as F

from tests.reference import randn
from tests.rules.moving import sent, summing

IMAGES = randn(4, 6, 6, 5)

WINDOWS = {
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, (4, 2)),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
    "interpolate": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    **{mode: lambda x, mode=mode: F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")},
    "constant": lambda x: F.pad(x, (1, -2, 2, 0), value=3),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_op_keeps_a_split_of_the_batch_or_the_channels(name):
    for placement in ("S(0)", "S(1)"):
        assert sent(WINDOWS[name], (IMAGES, placement)) == (placement, [])
    assert [kind for kind, _ in sent(WINDOWS[name], (IMAGES, "S(2)"))[1]] == ["all_gather"]


def test_padding_keeps_the_split_of_a_dimension_that_it_leaves_alone():
    assert sent(lambda x: F.pad(x, (1, 1, 0, 0), "reflect"), (IMAGES, "S(2)")) == ("S(2)", [])


@pytest.mark.parametrize(
    ("image", "kernel", "expected"),
    [
        ("S(0)", "I", ("S(0)", [])),
        ("I", "S(0)", ("S(1)", [])),
        ("S(1)", "S(1)", ("I", summing(4 * 5 * 4 * 3))),
    ],
)
def test_a_convolution_splits_as_a_linear_layer_does(image, kernel, expected):
    assert sent(lambda *xs: F.conv2d(*xs), (IMAGES, image), (randn(5, 6, 3, 3), kernel), (randn(5), "I")) == expected


def test_a_transposed_convolution_splits_by_its_output_channels():
    assert sent(lambda x, w: F.conv_transpose2d(x, w, stride=2), (IMAGES, "I"), (randn(6, 5, 2, 2), "S(1)")) == (
        "S(1)",
        [],
    )


@pytest.mark.parametrize(("groups", "ways", "free"), [(6, 4, True), (3, 3, True), (2, 3, False)])
def test_a_grouped_convolution_is_free_where_ranks_hold_whole_groups(groups, ways, free):
    kernel = randn(6, 6 // groups, 3, 3)
    _, moved = sent(lambda x, w: F.conv2d(x, w, groups=groups), (IMAGES, "S(1)"), (kernel, "S(0)"), ways=ways)
    assert (not moved) == free


def test_a_kernel_of_one_pixel_keeps_a_spatial_split():
    assert sent(lambda x, w: F.conv2d(x, w), (IMAGES, "S(3)"), (randn(2, 6, 1, 1), "I")) == ("S(3)", [])
