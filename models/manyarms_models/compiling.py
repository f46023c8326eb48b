"""The decorators that compile CPU loops.

Compiling is most of the time of a first run. It is quickest for plain loops that allocate nothing, and that
call only `inlined` helpers: a `compiled` helper is optimised again in every caller.

numba's cache notices a change only in a loop's own file. After you change a loop that another file calls,
delete that file's `__pycache__`.
"""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

import numba

_F = TypeVar("_F", bound=Callable[..., object])


def compiled(function: _F, **more: object) -> _F:
    # Sums may be reordered, but NaN and infinity keep their meaning.
    options = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}
    loop = numba.njit(**options, **more)(function)
    try:
        loop.enable_caching()
    except RuntimeError:  # neither the installation nor the home folder can be written to
        with suppress(OSError, RuntimeError):
            numba.config.CACHE_DIR = str(_private_folder())
            loop.enable_caching()
    return cast(_F, loop)


def inlined(function: _F) -> _F:
    return compiled(function, inline="always")


def in_place(function: _F) -> _F:
    """Compile a loop that neither allocates nor returns an array, without slow reference counting."""
    return compiled(function, _nrt=False)


def _private_folder() -> Path:
    """Return a temporary folder that only this user can write to, since numba executes its cache."""
    folder = Path(tempfile.gettempdir(), f"manyarms-numba-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise PermissionError(f"{folder} is not private.")
    return folder
