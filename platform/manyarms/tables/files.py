"""Reading text and Parquet files a part at a time, whether they are local or remote, gzipped or not."""

import codecs
import gzip
import hashlib
import io
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet
from bs4.dammit import EncodingDetector

from manyarms.core.text import decode, require_size
from manyarms.errors import InputError

MAX_BYTES = 2**32
"""The limit for a file that is read whole, once it is unpacked."""
MAX_LINE = 2**26
_CHUNK = 2**21
_VALUES_PER_BATCH = 2**17


@dataclass(frozen=True)
class FilePart:
    """A file on any of Arrow's file systems, or a part of one.

    Attributes:
        name: What messages call the file.
        path: Its path within `filesystem`.
        filesystem: `None` for a local file.
        start: The first byte of a text file, or the first row group of a Parquet file.
        stop: Where the part ends, in the same unit. `None` is the end of the file.
        content: The whole file, for a machine that cannot open it.
    """

    name: str
    path: str
    filesystem: pyarrow.fs.FileSystem | None = None
    start: int = 0
    stop: int | None = None
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, file: "File") -> "FilePart":
        return file if isinstance(file, FilePart) else cls(str(file), str(file))

    def __str__(self) -> str:
        return self.name

    def whole(self) -> "FilePart":
        return replace(self, start=0, stop=None)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open the whole file as it is stored. An error in reading it becomes an `InputError`."""
        try:
            if self.content is not None:
                raw: Any = io.BytesIO(self.content)
            else:
                raw = self.filesystem.open_input_file(self.path) if self.filesystem else io.FileIO(self.path)
            with io.BufferedReader(raw) as file:
                yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self}: the gzip file is damaged ({error}).") from None
        except UnicodeError:
            raise InputError(f"{self}: this is not a text file. Save it as UTF-8.") from None
        except OSError as error:
            raise InputError(f"{self}: cannot be read: {error.strerror or error}.") from None


File: TypeAlias = Path | FilePart
Container = Literal["parquet", "workbook", "text"]


@contextmanager
def open_unzipped(path: File) -> Iterator[Any]:
    """Open a file for reading bytes, through gzip if it is gzipped."""
    with FilePart.of(path).open() as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def container_at(path: File) -> Container:
    """Tell the type of a file from its first bytes."""
    with open_unzipped(path) as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return "workbook"
    return "parquet" if start == b"PAR1" else "text"


def digest(path: File, size: int | None = None) -> str:
    """Return the SHA-256 of a file as it is stored, or of its first `size` bytes."""
    sha256 = hashlib.sha256()
    with FilePart.of(path).open() as file:
        for chunk in _chunks(file, _CHUNK, size):
            sha256.update(chunk)
    return sha256.hexdigest()


def whole_file(path: File) -> bytes:
    """Return the unzipped bytes of a file that is within `MAX_BYTES`."""
    require_whole_fit(path)
    with open_unzipped(path) as file:
        return file.read()


def require_whole_fit(path: File) -> None:
    """Refuse a file that is too large to read whole."""
    if isinstance(path, Path):
        require_size(path, MAX_BYTES)
    with open_unzipped(path) as file:
        zipped = isinstance(file, gzip.GzipFile)  # seeking finds the size without storing data
        require_fit(file.seek(MAX_BYTES + 1) if zipped else file.seek(0, io.SEEK_END), path)


def require_fit(unpacked_bytes: int, path: File | str) -> None:
    if unpacked_bytes > MAX_BYTES:
        raise InputError(f"{path}: it unpacks to over {MAX_BYTES // 2**30} GiB, the limit. Use fewer rows.")


def text_blocks(path: File, size: int | None = None) -> Generator[bytes, None, None]:
    """Yield a file's text as UTF-8, in blocks of whole lines. Every line ends in a line feed.

    Args:
        path: The file, or a part of it that `split_text` made.
        size: Makes the blocks smaller than usual, in bytes.
    """
    part = FilePart.of(path)
    with open_unzipped(part) as file:
        if wide := _wide_encoding(file):
            file = codecs.EncodedFile(file, "utf-8", wide)
        elif part.start:
            file.seek(part.start)
        rest = b""
        for chunk in _chunks(file, min(size or _CHUNK, _CHUNK), part.stop and part.stop - part.start):
            # A carriage return at the very end may be half of a line break.
            end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
            if len(rest) + len(chunk) > MAX_LINE and len(rest) + len(chunk.splitlines()[0]) > MAX_LINE:
                raise InputError(f"{part}: a line is over {MAX_LINE // 2**20} MiB long, the limit.")
            if end:
                yield _as_utf8(rest + memoryview(chunk)[:end], part)
                rest = b""
            rest += chunk[end:]
        if rest:
            yield _as_utf8(rest + b"\n", part)


def text_head(path: File) -> str:
    """Return the start of a file's text: at least 2,000 lines, unless they take over 4 MiB."""
    head = b""
    with closing(text_blocks(FilePart.of(path).whole(), 2**16)) as blocks:
        for block in blocks:
            head += block
            if len(head) >= 2**22 or head.count(b"\n") >= 2000:
                break
    return head.decode()


def split_text(file: FilePart, length: int, size: int, *, at_blank_lines: bool = False) -> list[FilePart]:
    """Cut the first `length` bytes of a text file between lines, into parts of about `size` bytes.

    A file that is gzipped or in UTF-16 cannot be entered in the middle, so it stays whole.
    """
    starts = [0]
    with open_unzipped(file) as stream:
        if isinstance(stream, gzip.GzipFile) or _wide_encoding(stream):
            return [file]
        while starts[-1] + 1.5 * size < length:
            stream.seek(starts[-1] + size)
            line = stream.readline(MAX_LINE)
            while at_blank_lines and (line := stream.readline(MAX_LINE)).strip():
                continue
            if not line.endswith(b"\n") or stream.tell() >= length:
                break
            starts.append(stream.tell())
    return [replace(file, start=a, stop=b) for a, b in zip(starts, [*starts[1:], length], strict=True)]


def _chunks(file: Any, size: int, limit: int | None) -> Iterator[bytes]:
    while chunk := file.read(size if limit is None else min(size, limit)):
        limit = limit and limit - len(chunk)
        yield chunk


def _wide_encoding(file: Any) -> str | None:
    """Return the encoding that a byte-order mark declares if it is UTF-16 or UTF-32, or else `None`."""
    _, encoding = EncodingDetector.strip_byte_order_mark(file.peek(4))
    return None if encoding == "utf-8" else encoding


def _as_utf8(block: bytes, file: FilePart) -> bytes:
    block = decode(block, file).encode()
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


class ParquetReader:
    """An open Parquet file, or some of its row groups.

    Attributes:
        schema: Its columns, as it stores them.
        names: Their names.
    """

    def __init__(self, stream: Any, part: FilePart) -> None:
        self._stream = stream
        self._part = part
        self._file = pyarrow.parquet.ParquetFile(stream)
        self.schema = self._file.schema_arrow
        self.names: list[str] = self.schema.names
        self._groups = list(map(self._file.metadata.row_group, range(self._file.num_row_groups)))

    @property
    def values_per_row(self) -> int:
        """How many values an average row holds, counting each entry of a list."""
        return max(1, self._count_values() // max(1, self._file.metadata.num_rows))

    def read(self) -> pa.Table:
        """Read every row and column, unless they would take too much memory."""
        require_fit(8 * self._count_values(), self._part)
        return self._file.read()

    def batches(
        self, columns: Sequence[str], rows: int | None = None, categories: Sequence[str] = ()
    ) -> Iterator[tuple[int, Any]]:
        """Yield record batches, each with the number of its first row. Rows count from 1.

        Args:
            columns: What to read.
            rows: The rows in a batch. By default a batch takes about a megabyte.
            categories: Columns of text to leave dictionary-encoded.
        """
        rows = rows or max(1, _VALUES_PER_BATCH // self.values_per_row)
        options = {"read_dictionary": list(categories), "buffer_size": 2**20, "pre_buffer": False}
        file = pyarrow.parquet.ParquetFile(self._stream, metadata=self._file.metadata, **options)
        groups = range(len(self._groups))[self._part.start : self._part.stop]
        first = 1 + sum(group.num_rows for group in self._groups[: self._part.start])
        for batch in file.iter_batches(rows, groups, list(columns), use_threads=False):
            yield first, batch
            first += batch.num_rows

    def split(self, rows: int) -> list[FilePart]:
        """Split the file between row groups, into parts of at least `rows` rows, except perhaps the last."""
        starts = [0]
        held = 0
        for index, group in enumerate(self._groups):
            if held >= rows:
                starts.append(index)
                held = 0
            held += group.num_rows
        stops = [*starts[1:], len(self._groups)]
        return [replace(self._part, start=a, stop=b) for a, b in zip(starts, stops, strict=True)]

    def _count_values(self) -> int:
        return sum(group.column(at).num_values for group in self._groups for at in range(group.num_columns))


@contextmanager
def open_parquet(path: File) -> Iterator[ParquetReader]:
    """Open a Parquet file. An error from corrupt data within the `with` block becomes an `InputError`."""
    with open_unzipped(path) as stream:
        try:
            yield ParquetReader(stream, FilePart.of(path))
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path}: the Parquet file is damaged ({error}).") from None
