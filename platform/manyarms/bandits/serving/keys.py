"""The keys that guard the service."""

import hmac
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from manyarms.core.files import as_write_error
from manyarms.errors import InputError

API_KEY = "MANYARMS_API_KEY"
ADMIN_KEY = "MANYARMS_ADMIN_KEY"


@dataclass(frozen=True, repr=False)
class Keys:
    """`admin` is `None` while the routes under /admin are off. `file` is where a key that we made is kept."""

    api: str
    admin: str | None = None
    file: Path | None = None

    @classmethod
    def for_store(cls, store: Path) -> Self:
        """From the environment. Without an API key there, from a file beside the store, made if need be."""
        admin = os.environ.get(ADMIN_KEY, "").strip() or None
        given = os.environ.get(API_KEY, "").strip()
        file = None if given else store.with_name(f"{store.name}.key")
        api = given if file is None else _key_in(file)
        if api == admin:
            raise InputError(f"{ADMIN_KEY} is the API key too, so every client could use it. Choose another.")
        return cls(api, admin, file)

    def opens_api(self, key: bytes) -> bool:
        return _matches(key, self.api) | self.opens_admin(key)

    def opens_admin(self, key: bytes) -> bool:
        return self.admin is not None and _matches(key, self.admin)


def _matches(given: bytes, key: str) -> bool:
    return hmac.compare_digest(given, os.fsencode(key))


def _key_in(file: Path) -> str:
    """The caller holds the store's lock, so nobody else makes the file meanwhile."""
    with as_write_error(file):
        if not file.exists() or not file.stat().st_size:
            file.unlink(missing_ok=True)
            file.touch(0o600, exist_ok=False)
            file.write_text(f"{secrets.token_urlsafe(32)}\n")
        if file.stat().st_mode & 0o077:
            raise InputError(
                f"{file} can be read by others. Run `chmod 600` on it, or delete it for a new key."
            )
        if not (key := os.fsdecode(file.read_bytes().strip())):
            raise InputError(f"{file} holds no key. Delete it for a new one.")
    return key
