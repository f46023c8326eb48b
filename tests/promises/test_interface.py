import pytest

from tests.promises.interface import current, pinned


def test_every_name_that_a_released_manual_shows_is_still_there():
    pytest.importorskip("flwr")
    assert sorted(pinned() - current()) == []
