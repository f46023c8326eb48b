"""Identify a decision's user. One user's visits are correlated, so the baseline and intervals go by user."""

import functools
import hashlib
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from manyarms_models.bandits.features import as_text, plain_tree

_MAX_DEPTH = 3
_NAMES = ("user", "uid", "visitor", "customer", "member")  # the most telling first
_USER_ID = re.compile(r"(?:^|[._^ -])(user|visitor|customer|member)[._^ -]?id$|^(?:user[._^ -])?(uid)$")
_NOBODY = {"", "-1", "anon", "anonymous", "guest", "none", "null", "undefined", "unknown"}


def find_unit(unit: Any, context: Any, salt: str) -> tuple[int | None, str | None]:
    """Return a keyed hash of the user's id, and the id's source: `unit`, or the name of a context field."""
    if unit is None:
        *_, field, unit = min(_user_fields(context, "", _MAX_DEPTH), default=(None, None))
    elif isinstance(unit := plain_tree("unit", unit), str | int) and unit != "":
        field = "unit"
    else:
        raise ValueError(f"unit is {reprlib.repr(unit)}; give the user's id, as text or a whole number.")
    return (None, None) if field is None else (unit_hash(as_text("unit", unit), salt), field)


def find_user_field(names: Iterable[str]) -> str | None:
    """Return the field of a log that `find_unit` would take for the user's id, if there is one."""
    ranked = [(rank, len(name), name) for name in names if (rank := _rank_of(name)) is not None]
    return min(ranked)[-1] if ranked else None


def unit_hash(text: str, salt: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8, key=salt.encode()).digest()
    return int.from_bytes(digest) >> 1


def _user_fields(tree: Any, path: str, depth: int) -> Iterator[tuple[int, int, str, str]]:
    """Yield the fields such as `user_id` or `user.id`, and their values. The best one sorts first."""
    for key, value in tree.items() if depth and isinstance(tree, dict) else ():
        field = path + key[-64:]
        if isinstance(value, dict):
            yield from _user_fields(value, f"{field}.", depth - 1)
        elif (rank := _rank_of(field)) is not None and isinstance(value, str | int | float):
            text = as_text(field, value)
            if text.lower() not in _NOBODY:
                yield rank, len(field), field, text


@functools.lru_cache(maxsize=4096)
def _rank_of(field: str) -> int | None:
    found = _USER_ID.search(field.lower())
    return None if found is None else _NAMES.index(found[1] or found[2])
