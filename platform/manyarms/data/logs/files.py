"""Reading a file that may be far larger than memory."""

import codecs
import gzip
import hashlib
import io
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from manyarms.experiment.errors import InputError
from manyarms.experiment.text import decode

_CHUNK = 2**21


@contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged ({error}).") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


def digest(path: Path) -> str:
    with _reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_parquet(path: Path) -> bool:
    with _reading(path) as file:
        return file.read(4) == b"PAR1"


def text_chunks(path: Path) -> Generator[str, None, None]:
    """The text, gzipped or not, in pieces that end where a line does. Every line ends in one newline."""
    with _reading(path) as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        if (start := stream.peek(4)).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path}: this is a workbook or a zip archive. Save the log as CSV or Parquet.")
        utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Latin-1 keeps the bytes as they are, for `decode` to judge.
        with io.TextIOWrapper(stream, "utf-16" if utf16 else "latin-1") as lines:
            while chunk := lines.read(_CHUNK) + lines.readline():
                yield chunk if utf16 else decode(chunk.encode("latin-1"), path)
