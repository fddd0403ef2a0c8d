"""Settings shared by every test, and the `ranks` fixture."""

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.ranks import Ranks

torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    """Four Gloo processes: `ranks.run(fn, *args)` returns what `fn(*args)` gives on each."""
    with Ranks(4) as pool:
        yield pool
