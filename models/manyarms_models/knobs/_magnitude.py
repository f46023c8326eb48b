"""The numbers in values such as `4k` and `20ms`."""

import re
from numbers import Real
from typing import Any

_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?(?:([kmgt])i?b?|b)?", re.IGNORECASE)
_TIME = re.compile(r"(\d+\.?\d*) ?(ns|us|ms|s|min|h)")
_SECONDS = {
    "ns": ("e-9", 1),
    "us": ("e-6", 1),
    "ms": ("e-3", 1),
    "s": ("", 1),
    "min": ("", 60),
    "h": ("", 3600),
}


def magnitude(value: Any) -> float | None:
    """Read a number, a size or a time as configuration files write them.

    Args:
        value: Such as `4`, `"4"`, `"4k"` or `"20ms"`.

    Returns:
        The number, in bytes or seconds if it has a unit. `None` for any other value.

    Example:
        >>> magnitude("4k"), magnitude("20ms"), magnitude("auto")
        (4096.0, 0.02, None)
    """
    if not isinstance(value, str):
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None
    if size := _SIZE.fullmatch(value.strip()):
        return float(size[1]) * 1024 ** " kmgt".index((size[2] or " ").lower())
    if time := _TIME.fullmatch(value.strip()):
        exponent, factor = _SECONDS[time[2]]  # an exponent, since 9 * 1e-3 is not 0.009
        return float(time[1] + exponent) * factor
    return None
