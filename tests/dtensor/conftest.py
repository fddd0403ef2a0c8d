"""A larger pool, for meshes of three axes."""

import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="package")
def eight_ranks():
    """Three axes of more than one rank take eight."""
    with Ranks(8) as pool:
        yield pool
