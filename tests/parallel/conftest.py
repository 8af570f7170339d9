import pytest

from tests.parallel.world import World


@pytest.fixture(scope="session")
def worlds():
    """Gloo worlds by size, each started on first use."""
    by_size = {size: World(size) for size in (1, 2, 3, 4)}
    yield by_size
    for world in by_size.values():
        world.stop()
