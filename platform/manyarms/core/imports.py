"""Finding the user's own code from a `module:name` reference."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from manyarms.core.bundle import driver_object, local_path
from manyarms.errors import SettingError, did_you_mean

_loaded_from: dict[str, Path] = {}
_versions: dict[str, int] = {}


def user_modules() -> list[Path]:
    """List the user's source files that workers need: those in the folders that references loaded from."""
    files = set()
    for original in set(_loaded_from.values()):
        folder = local_path(original)
        files |= {original / file.name for file in folder.glob("*.py")}
        for name, module in list(sys.modules.items()):
            if (
                "." not in name
                and (folder / name).is_dir()
                and str(folder / name) in getattr(module, "__path__", ())
            ):
                files |= {original / file.relative_to(folder) for file in (folder / name).rglob("*.py")}
    return sorted(file for file in files if local_path(file).is_file())


@dataclass(frozen=True)
class Reference:
    """A class or function that the setting `key` names as `module:name`. `folder` is searched first."""

    key: str
    text: str
    folder: Path

    def load(self) -> Callable[..., Any]:
        return driver_object(self.text, self._find) if self.text.startswith("__main__:") else self._find()

    def call(self, options: Mapping[str, Any], options_key: str, **offered: Any) -> Any:
        """Call the function with the user's `options`, and the `offered` values that it has parameters for.

        If several offered values remain, and as many required parameters, they are matched in order.
        """
        function = self.load()
        signature = inspect.signature(function)
        free = [p for name, p in signature.parameters.items() if name not in options]
        given = {p.name: offered.pop(p.name) for p in free if p.name in offered}
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        unnamed = [
            p.name for p in free if p.default is p.empty and p.kind not in variadic and p.name not in given
        ]
        if len(unnamed) == len(offered) > 1:
            given |= dict(zip(unnamed, offered.values(), strict=True))
        try:
            signature.bind(**given, **options)
        except TypeError as error:
            raise SettingError(
                self.key, f"its parameters {signature} do not match {options_key}: {error}."
            ) from None
        return function(**given, **options)

    def _find(self) -> Callable[..., Any]:
        module = self.import_module()
        name = self.text.partition(":")[2]
        found = getattr(module, name, None)
        if not callable(found):
            names = [n for n, value in vars(module).items() if callable(value) and not n.startswith("_")]
            raise SettingError(
                self.key, f"{module.__name__} has no class or function {name}. {did_you_mean(name, names)}"
            )
        return found

    def import_module(self) -> ModuleType:
        module, _, name = self.text.partition(":")
        if not name or module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
            raise SettingError(
                self.key, f"{self.text} must have the form module:name, with no .py and no folder."
            )
        self._prefer_folder(module.partition(".")[0])
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # one of the module's own imports failed, and its traceback says which
            raise SettingError(self.key, f"no module {module} is in {self.folder} or installed.") from None

    def _prefer_folder(self, package: str) -> None:
        folder = local_path(self.folder)
        if package == "__main__" or not ((folder / f"{package}.py").is_file() or (folder / package).is_dir()):
            return
        # Two experiments in one process may each have a module of this name, and a user may edit one
        # between two runs. Workers always start from the files.
        files = sorted([*folder.glob(f"{package}.py"), *(folder / package).rglob("*.py")])
        version = hash(tuple(file.read_bytes() for file in files))
        if (_loaded_from.setdefault(package, self.folder), _versions.setdefault(package, version)) != (
            self.folder,
            version,
        ):
            _versions[package] = version
            for file in files:  # Python misses an edit that keeps the size, within the same second
                with suppress(OSError):
                    Path(importlib.util.cache_from_source(str(file))).unlink()
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
            _loaded_from[package] = self.folder
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
