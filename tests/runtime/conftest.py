"""Runs one check on either backend."""

import pytest

import shardlang as sl


@pytest.fixture(params=["simulated", "distributed"])
def on_four(request):
    """Runs `check(mesh, ...)` on four ranks of either backend."""
    if request.param == "simulated":
        return lambda check, *args: on_mesh("simulated", check, *args)
    return lambda check, *args: request.getfixturevalue("ranks").run(on_mesh, "distributed", check, *args)


def on_mesh(kind, check, *args):
    check(getattr(sl.Mesh, kind)({"dp": 4}), *args)
