"""The keys that guard the service."""

import base64
import binascii
import hmac
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, TypeAlias

from starlette.exceptions import HTTPException

from manyarms.core.files import as_write_error
from manyarms.errors import InputError

API_KEY = "MANYARMS_API_KEY"
ADMIN_KEY = "MANYARMS_ADMIN_KEY"

Access: TypeAlias = Literal["api", "browser", "admin"]


@dataclass(frozen=True, repr=False)
class Keys:
    """The service's API key and admin key.

    `admin` is empty if the routes under /admin are off. `file` is where a generated API key is stored.
    """

    api: str
    admin: str
    file: Path | None = None

    def __post_init__(self) -> None:
        if self.api and self.api == self.admin:
            raise InputError(f"{ADMIN_KEY} is the API key too, so every client could use it. Choose another.")

    @classmethod
    def from_environment(cls, *, required: bool) -> Self:
        api, admin = (os.environ.get(name, "").strip() for name in (API_KEY, ADMIN_KEY))
        if required and not api:
            raise InputError(f"Set {API_KEY} to a secret key, the same for every replica of this store.")
        return cls(api, admin)

    def with_file_beside(self, store: Path) -> Self:
        """Fall back on the API key in the file `STORE.key` if none is set, creating the file if necessary."""
        file = store.with_name(f"{store.name}.key")
        return self if self.api else replace(self, api=_key_in(file), file=file)

    def check(self, headers: dict[bytes, bytes], access: Access) -> None:
        """Raise `HTTPException` unless a request has the key that it needs. The admin key opens all."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = headers.get(b"ocp-apim-subscription-key") or token.strip() * (scheme.lower() == b"bearer")
        # A browser resends Basic credentials even on cross-site requests, so only pages accept them.
        if access == "browser" and scheme.lower() == b"basic":
            with suppress(binascii.Error):
                given = base64.b64decode(token).partition(b":")[2]
        is_admin = _matches(given, self.admin)
        if not (is_admin | _matches(given, self.api)):
            if access == "browser":
                challenge = {"WWW-Authenticate": 'Basic realm="manyarms", charset="UTF-8"'}
                raise HTTPException(401, "Give the key as the password, with any user name.", challenge)
            message = "Give the key as a bearer token, or in the header Ocp-Apim-Subscription-Key."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if access == "admin" and not self.admin:
            raise HTTPException(403, f"These routes are off. Start the service with {ADMIN_KEY} set.")
        if access == "admin" and not is_admin:
            raise HTTPException(403, f"These routes need the key in {ADMIN_KEY}.")


def _matches(given: bytes, key: str) -> bool:
    return bool(key) and hmac.compare_digest(given, os.fsencode(key))


def _key_in(file: Path) -> str:
    """Read or make the key. The caller holds the store's lock, so nobody else makes the file meanwhile."""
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
