"""Parsing and formatting numbers that have thousands separators and units."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

import numpy as np

_GROUP_MARKS = ",'’_ \u00a0\u202f"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+−]?)(?:
        (?P<comma>[1-9]\d{{0,2}}(?:[. \u00a0\u202f]\d{{3}})+,\d+ | [1-9]\d{{0,2}}(?:\.\d{{3}}){{2,}}(?![\d,]))
      | (?P<grouped>[1-9]\d{{0,2}}(?:,\d\d(?=,))*(?:[{_GROUP_MARKS}]\d{{3}})+(?!\d)(?:\.\d+)?)
      | (?P<decimal_comma>\d+,\d+)
      | (?P<plain>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{{1,3}})?)
    )\s*""",
    re.VERBOSE,
)
_UNIT = re.compile(r"(?P<head>[^\W\d]*|%)(?: (?P<noun>[^\W\d]+))?(?:/(?P<per>[^\W\d]+))?[,.;]?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)(?:elapsed)?")
_TIME_PART = re.compile(r"(\d+(?:[.,]\d+)?)(h|min|[mnuµμ]s|m|s) ?")
_TIMES = {
    "ps|picoseconds?": "1e-12",
    "ns|nsecs?|nanoseconds?": "1e-9",
    "[uµμ]s|[uµμ]secs?|micros|microseconds?": "1e-6",
    "ms|msecs?|millis|milliseconds?": "1e-3",
    "s|secs?|seconds?": "1",
    "m|mins?|minutes?": "60",
    "h|hrs?|hours?": "3600",
}
_PREFIXED = re.compile(
    r"(?:([kKMGT]|[mg](?=b))(i?))?"
    r"(B|b|[Bb]ytes?|bits?|[bfpqrt]ps|Hz|IOPS|FLOPS?|FLOPs|(?:op|flop|elem|req|msg|item|row|tok|txn)s?|J|Wh?|)"
)
_SMALL = re.compile(r"([muµμ])(J|Wh?)")
_DISPLAY = {
    "s": ((1e-9, "ns"), (1e-6, "µs"), (1e-3, "ms"), (1.0, "s")),
    "B": ((1.0, "B"), (1e3, "kB"), (1e6, "MB"), (1e9, "GB"), (1e12, "TB")),
    "bit": ((1.0, "bit"), (1e3, "kbit"), (1e6, "Mbit"), (1e9, "Gbit"), (1e12, "Tbit")),
    "Hz": ((1.0, "Hz"), (1e3, "kHz"), (1e6, "MHz"), (1e9, "GHz")),
}


class Quantity(NamedTuple):
    value: float
    unit: str = ""
    """The base unit, without a prefix, such as `s`, `B` or `B/s`."""
    scale: float = 1.0
    """The factor from the written unit to `unit`, such as 0.001 for `ms`."""
    comma: str = ""
    """How a comma in the number was interpreted: `thousands`, `decimals`, or empty without a comma."""


def parse_quantity(text: str) -> Quantity | None:
    """Parse text such as `5,933`, `850ms`, `1.2 GiB/s` or `1m30.5s`. Return `None` for a non-number."""
    text = text.strip()
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
        return Quantity(3600 * hours + 60 * minutes + seconds, "s")
    if len(parts := _TIME_PART.findall(text)) > 1 and not _TIME_PART.sub("", text):
        times = (Decimal(count.replace(",", ".")) * (known_unit(name) or (0,))[0] for count, name in parts)
        return Quantity(float(sum(times)), "s")
    if not (number := _NUMBER.match(text)) or not (written := _UNIT.fullmatch(text[number.end() :])):
        return None
    if decimals := number["comma"] or number["decimal_comma"]:
        digits = re.sub(r"[^\d,]", "", decimals).replace(",", ".")
    else:
        digits = re.sub(f"[{_GROUP_MARKS}]", "", number["grouped"] or number["plain"])
    scale, unit = known_unit(written["head"]) or (Decimal(1), written["head"])
    unit = f"{unit} {written['noun'] or ''}".strip()
    if per := written["per"]:
        divisor, per = known_unit(per) or (Decimal(1), per)
        scale /= divisor
        unit += f"/{per}"
    value = float(Decimal(number["sign"].replace("−", "-") + digits) * scale)
    comma = "" if "," not in number[0] else "decimals" if decimals else "thousands"
    return Quantity(value, unit, float(scale), comma) if math.isfinite(value) else None


def known_unit(name: str) -> tuple[Decimal, str] | None:
    """Return the scale and the base unit of a time, a size, or a bare prefix such as `k`."""
    for spellings, seconds in _TIMES.items():
        if name != "M" and re.fullmatch(spellings, name.lower()):
            return Decimal(seconds), "s"
    if small := _SMALL.fullmatch(name):
        return Decimal("1e-3" if small[1] == "m" else "1e-6"), small[2]
    if not (match := _PREFIXED.fullmatch(name)):
        return None
    prefix, binary, base = match.groups("")
    is_bytes = base[:1] == "B" or base.startswith("byte") or name in ("kb", "mb", "gb")
    scale = (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    return Decimal(scale), "B" if is_bytes else "bit" if base in ("b", "bits") else base


def same_unit(first: str, second: str) -> bool:
    """Compare two units, ignoring a plural as in `1 error` and `2 errors`."""
    return len({re.sub(r"(?<=\w\w)s\b", "", unit) for unit in (first, second)}) == 1


def format_quantity(value: float, unit: str = "") -> str:
    """Format to four significant digits, but keep every integer digit, as in `850 ms` or `558,912`."""
    head, slash, per = unit.partition("/")
    if value and head in _DISPLAY:
        fitting = [step for step in _DISPLAY[head] if step[0] <= abs(value)]
        scale, head = fitting[-1] if fitting else _DISPLAY[head][0]
        value /= scale
    if value and not 1e-12 < abs(value) < 1e18:
        number = f"{value:.4g}"
    elif abs(value) >= 999.95:
        number = f"{value:,.0f}"
    else:
        number = np.format_float_positional(value + 0.0, precision=4, fractional=False, trim="-")
    return f"{number}{'' if head in ('', '%') else ' '}{head}{slash}{per}"
