"""Every public name can be used from its docstring, and the examples there run."""

import doctest
import importlib
import inspect
import re

import pytest

from tests.promises.interface import MODULES, is_ours
from tests.support import ROOT

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
}
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(root).with_suffix("").parts)
    for root in (ROOT / "platform", ROOT / "models")
    for path in root.rglob("*.py")
    if ">>> " in path.read_text()
)


def own_methods(cls):
    """Those that override another library's, such as Gymnasium's `step`, are documented there."""
    foreign = {name for base in cls.__mro__ if not is_ours(base) for name in vars(base)}
    members = {name: getattr(cls, name, None) for name in set(dir(cls)) - foreign if name[0] != "_"}
    return {name: found for name, found in members.items() if inspect.isroutine(found) and is_ours(found)}


def gaps(function, text):
    if not text:
        return ["a docstring"]
    signature = inspect.signature(function)
    named = [
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "_ray_trace_ctx") and parameter.kind < parameter.VAR_KEYWORD
    ]
    missing = [name for name in named if not re.search(rf"^ +\*?{name}:", text, re.MULTILINE)]
    returns = signature.return_annotation not in (None, "None", signature.empty)
    return missing + ["Returns"] * bool(named and returns and not re.search("(Returns|Yields):", text))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_arguments_and_result(name):
    thing = PUBLIC[name]
    if inspect.isclass(thing):
        found = {
            member: gaps(method, inspect.getdoc(method)) for member, method in own_methods(thing).items()
        }
        if is_ours(thing.__init__):
            texts = [inspect.getdoc(thing), inspect.getdoc(thing.__init__)]
            found["__init__"] = gaps(thing.__init__, "\n".join(filter(None, texts)))
        assert thing.__doc__
    else:
        found = {name: gaps(thing, inspect.getdoc(thing))}
    assert {member: missing for member, missing in found.items() if missing} == {}


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module):
    results = doctest.testmod(importlib.import_module(module), optionflags=doctest.ELLIPSIS)
    assert results.attempted
    assert not results.failed
