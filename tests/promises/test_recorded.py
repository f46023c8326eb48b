"""This release computes what earlier ones did, and still has their importable names and pickled classes."""

import gzip
import importlib
import json
import pickle

import pytest

from tests.promises.recorded import CHOICES, RECORDED, RECORDINGS, as_json


def assert_same(found, recorded, place="value"):
    """A later release may add keys, and round its sums differently."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_same(found[key], value, f"{place}[{key!r}]")
    elif isinstance(recorded, list):
        for index, pair in enumerate(zip(found, recorded, strict=True)):
            assert_same(*pair, f"{place}[{index}]")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=1e-3, abs=1e-6), place
    else:
        assert found == recorded, place


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("on-workers")) for name in RECORDINGS],
)
def test_the_recorded_value_is_computed_again(name):
    assert_same(json.loads(as_json(RECORDINGS[name]())), recorded(name))


def test_every_exported_name_can_still_be_imported():
    exported = recorded("exports")
    modules = {name: importlib.import_module(name) for name in exported}
    missing = [f"{m}.{name}" for m in exported for name in exported[m] if not hasattr(modules[m], name)]
    assert missing == []


@pytest.mark.parametrize("name", sorted(path.stem for path in RECORDED.glob("pickles/*.gz")))
def test_a_pickled_learner_makes_the_choices_of_a_saved_one(name):
    learner = pickle.loads(gzip.decompress((RECORDED / "pickles" / f"{name}.gz").read_bytes()))
    assert_same(json.loads(as_json(CHOICES[name](learner))), recorded(f"choices-{name}"))


def test_every_class_that_a_pickle_may_name_is_still_there():
    for module, name in recorded("classes"):
        assert callable(getattr(importlib.import_module(module), name))
