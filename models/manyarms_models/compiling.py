"""The decorators that compile CPU loops.

numba's cache notices a change only in a loop's own file. After you change a loop that another file calls,
delete that file's `__pycache__`.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

_F = TypeVar("_F", bound=Callable[..., object])


def compiled(function: _F, inline: str = "never") -> _F:
    # Sums may be reordered, but NaN and infinity keep their meaning.
    options = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "inline": inline}
    try:
        return cast(_F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder that numba's cache can be written to
        return cast(_F, numba.njit(**options)(function))


def inlined(function: _F) -> _F:
    return compiled(function, inline="always")
