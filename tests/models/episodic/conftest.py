import pytest

from manyarms.core.threads import limited_threads


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """On arrays this small, more threads only wait for each other."""
    with limited_threads(1):
        yield
