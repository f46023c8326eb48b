"""PostgreSQL addresses, whose passwords must reach no message, page or run folder."""

import re

_SCHEME = re.compile(r"postgres(ql)?://", re.IGNORECASE)


def is_address(location: object) -> bool:
    """Return whether this is a `postgresql://` address."""
    return isinstance(location, str) and bool(_SCHEME.match(location))


def without_password(address: str) -> str:
    """Remove the password, whether it follows the user's name or is a parameter.

    The part up to the last `@` counts as the login, so a password that was not percent-encoded goes too.
    """
    if not is_address(address):
        return address
    address = re.sub(r"(?i)(?<=[?&])\w*password=[^&]*&?", "", address).rstrip("?&")
    return re.sub(r"(?s)(://[^:@/]*):.*@", r"\1@", address)
