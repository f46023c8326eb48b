"""Whom a decision is for. A user's visits are not independent, so the baseline and intervals go by user."""

import functools
import hashlib
import re
import reprlib
from typing import Any

from manyarms_models.bandits.features import as_text, plain_tree

_MAX_DEPTH = 3
_USER_ID = re.compile(r"(^|[._ -])((user|customer|visitor|member|account)[._ -]?id|uid)$", re.IGNORECASE)


def find_unit(unit: Any, context: Any, salt: str) -> tuple[int | None, str | None]:
    """Return a keyed hash of the user, and what named the user: `unit`, or else a field of the context."""
    if unit is None:
        field, unit = _evident_user(context, "", _MAX_DEPTH)
    elif isinstance(unit := plain_tree("unit", unit), str | int) and unit != "":
        field = "unit"
    else:
        raise ValueError(f"unit is {reprlib.repr(unit)}; give the user's id, as text or a whole number.")
    return (None, None) if field is None else (unit_hash(as_text("unit", unit), salt), field)


def unit_hash(text: str, salt: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8, key=salt.encode()).digest()
    return int.from_bytes(digest) >> 1


def _evident_user(tree: Any, path: str, depth: int) -> tuple[str | None, Any]:
    """Find a field such as `user_id`, `userId` or `user.id`."""
    for key, value in tree.items() if depth and isinstance(tree, dict) else ():
        if isinstance(value, dict):
            if (found := _evident_user(value, f"{path}{key[-64:]}.", depth - 1))[0]:
                return found
        elif isinstance(value, str | int | float) and value != "" and _names_a_user(path + key[-64:]):
            return path + key, value
    return None, None


@functools.lru_cache(maxsize=4096)
def _names_a_user(path: str) -> bool:
    return bool(_USER_ID.search(path))
