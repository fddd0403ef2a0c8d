"""The command-line parsing that the examples share."""

import argparse
import math
import os
import re

import torch

import shardlang as sl
from shardlang.examples.launch import under_torchrun

AXES = ("dp", "tp")


def command(name: str, description: str | None) -> argparse.ArgumentParser:
    """A parser for the example of that name, with no options yet."""
    return argparse.ArgumentParser(
        f"python -m shardlang.examples.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def count(text: str) -> int:
    """An argparse type for a whole number of at least 1."""
    if not re.fullmatch(r"\s*\+?[0-9]{1,9}\s*", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 999999999, not {text!r}")
    return int(text)


def parse_mesh(text: str) -> dict[str, int]:
    """Parse a mesh such as "dp=2,tp=2". Any spacing or letter case works, as do colons for "=" and dict syntax."""
    tidy = re.sub(r"\s*[=:]\s*", "=", re.sub(r"""[{}<>()'"]""", " ", text.lower()))
    shape: dict[str, int] = {}
    for item in re.findall(r"[^\s,;]+", tidy) or [""]:
        match = re.fullmatch(r"(\w+)=(-?[0-9]{1,9})", item)
        if not match:
            raise ValueError(f"cannot read the mesh {text!r}; write it like dp=2,tp=2")
        axis, size = match[1], int(match[2])
        if axis not in AXES:
            raise ValueError(f"this model has no axis {axis!r}; its axes are dp (data) and tp (tensor)")
        if axis in shape:
            raise ValueError(f"the mesh {text!r} names {axis} twice")
        if size < 1 and size != -1:
            raise ValueError(f"the size of {axis} must be at least 1, not {size}")
        shape[axis] = size
    return shape


def make_mesh(text: str | None) -> sl.Mesh:
    """Real ranks under torchrun, else simulated ones, on the GPU if there is one."""
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun() else 4
    tp = math.gcd(ranks, 2)
    shape = {"dp": ranks // tp, "tp": tp} if text is None else parse_mesh(text)
    if not under_torchrun():
        if -1 in shape.values():
            raise ValueError("a size of -1 means 'the remaining processes', so it needs torchrun")
        return sl.Mesh.simulated(shape, device="cuda" if torch.cuda.is_available() else "cpu")
    if -1 not in shape.values() and math.prod(shape.values()) != ranks:
        raise ValueError(f"the mesh {text!r} has {math.prod(shape.values())} ranks, but torchrun started {ranks}")
    return sl.Mesh.distributed(shape)
