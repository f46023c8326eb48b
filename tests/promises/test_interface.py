from tests.promises.interface import current, pinned


def test_nothing_that_was_released_has_gone_or_changed():
    assert sorted(pinned() - current()) == []


def test_nothing_is_public_by_accident():
    assert sorted(current() - pinned()) == [], "if these are meant, run: python -m tests.promises.interface"
