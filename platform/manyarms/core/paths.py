"""Paths and addresses as users give them."""

import os
import re
from os import PathLike
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from manyarms.errors import InputError

StrPath: TypeAlias = str | PathLike[str]

_URI = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)  # one slash, since `Path` drops the second
_LOCAL_FILE = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
_POSTGRES = re.compile(r"postgres(ql)?://")


def user_path(given: StrPath) -> Path:
    """Return a local path, with `~` expanded and a `file://` URI followed.

    Raises:
        InputError: If it is another URI, which would otherwise become a folder such as `s3:`.
    """
    text = os.fspath(given)
    if local := _LOCAL_FILE.fullmatch(text):
        return Path(unquote(local[1]))
    if (uri := _URI.match(text)) and not os.path.lexists(text):
        raise InputError(f"{uri[1]}://… is a URI, and only a local path works here. Copy it, or mount it.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (`Path.expanduser` fails on Excel's ~$book.xlsx)


def is_address(location: object) -> bool:
    """Return whether this is a `postgresql://` address."""
    return isinstance(location, str) and bool(_POSTGRES.match(location))


def without_password(address: str) -> str:
    """Remove the password from an address, whether it follows the user's name or is a parameter.

    The part up to the last `@` counts as the login, so a password that was not percent-encoded goes too.
    """
    if not is_address(address):
        return address
    address = re.sub(r"(?i)(?<=[?&])\w*password=[^&]*&?", "", address).rstrip("?&")
    return re.sub(r"(?s)(://[^:@/]*):.*@", r"\1@", address)
