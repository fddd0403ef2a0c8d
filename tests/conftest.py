"""Settings shared by every test, and the fixtures that run a test on several ranks."""

import pytest
import torch
from hypothesis import HealthCheck, settings

import shardlang as sl
from tests.ranks import PRELOADED, Ranks

torch.set_num_threads(1)
# Tests of models would otherwise import these in every rank, and again after each restart of a pool.
PRELOADED.extend(["shardlang", "transformers.models.llama.modeling_llama", "transformers.trainer", "peft"])

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_ranks: runs in a pool of processes")
    config.addinivalue_line("markers", "cpu_only(reason): is not moved to the GPU by tests/cuda/suite.py")
    config.addinivalue_line("markers", "cuda: is in tests/cuda")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "cuda":
            item.add_marker("cuda")
        elif {"ranks", "eight_ranks"} & set(item.fixturenames):
            item.add_marker("real_ranks")


@pytest.fixture(autouse=True)
def seeded():
    """So that a test draws the same numbers, whichever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def ranks():
    """Four Gloo processes: `ranks.run(fn, *args)` returns what `fn(*args)` gives on each."""
    with Ranks(4) as pool:
        yield pool


@pytest.fixture(params=["simulated", pytest.param("distributed", marks=pytest.mark.real_ranks)])
def on_four(request):
    """Runs `check(mesh, ...)` on four ranks of either backend."""
    if request.param == "simulated":
        return lambda check, *args: on_mesh("simulated", check, *args)
    return lambda check, *args: request.getfixturevalue("ranks").run(on_mesh, "distributed", check, *args)


def on_mesh(kind, check, *args):
    check(getattr(sl.Mesh, kind)({"dp": 4}), *args)
