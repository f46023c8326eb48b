"""Resolving the user's datasets, model and functions, whether named in settings or given to `federate`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyarms.core.imports import Reference
from manyarms.errors import SettingError

GIVEN = "given to manyarms.federate"
"""The placeholder value of a setting whose object was passed to `federate`, and has no `module:name`."""


@dataclass(frozen=True)
class UserCode:
    """Resolves settings such as `model.loss`.

    Attributes:
        folder: Where a module is looked for first.
        objects: The callables that were given directly, by the key of their setting.
    """

    folder: Path
    objects: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def reference(self, key: str, text: str) -> Reference:
        """Return a reference to the callable of the setting `key`, whose value is `text`."""
        if text != GIVEN:
            return Reference(key, text, self.folder)
        if key not in self.objects:
            raise SettingError(
                key,
                "it was an object given to manyarms.federate, which the run folder does not hold. "
                "Make the same call again with the same out, to resume the run or to get its model.",
            )
        return _GivenReference(key, text, self.folder, self.objects[key])

    def load(self, key: str, text: str | None) -> Callable[..., Any] | None:
        """Return the callable of an optional setting."""
        return None if text is None else self.reference(key, text).load()


@dataclass(frozen=True)
class _GivenReference(Reference):
    given: Callable[..., Any]

    def load(self) -> Callable[..., Any]:
        return self.given
