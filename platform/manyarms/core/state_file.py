"""The format of stored state: one safetensors file, with everything that is no array as JSON in its header.

The header also holds the format's version, what kind of thing the file is, and a SHA-256 of all of it.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from manyarms.core.files import write_atomically
from manyarms.core.migrations import FORMAT, migrated
from manyarms.errors import InputError, newer_format
from manyarms_models.state import State

_HEADER_KEY = "manyarms"


def pack_state(kind: str, state: State) -> tuple[str, dict[str, np.ndarray]]:
    """Split a state into JSON text and named arrays."""
    arrays: dict[str, np.ndarray] = {}
    places: dict[str, list[str | int]] = {}

    def without_arrays(value: Any, place: list[str | int]) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biuf":
                raise ValueError(
                    f"{place} is an array of {value.dtype}; only arrays of numbers can be stored."
                )
            name = ".".join(map(str, place))
            while name in arrays:
                name += "_"
            arrays[name] = np.asarray(value, order="C")
            places[name] = place
            return None
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: without_arrays(item, [*place, key]) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [without_arrays(item, [*place, index]) for index, item in enumerate(value)]
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        raise ValueError(f"{place} is {value!r}; only JSON values and numpy arrays can be stored.")

    return json.dumps({"kind": kind, "state": without_arrays(state, []), "arrays": places}), arrays


def state_bytes(kind: str, state: State) -> bytes:
    """Return the content of a state file."""
    body, arrays = pack_state(kind, state)
    header = {"format": FORMAT, "sha256": _checksum(body, arrays), "body": body}
    return safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(header)})


def write_state(path: Path, kind: str, state: State) -> None:
    write_atomically(path, state_bytes(kind, state))


def read_state(path: Path) -> tuple[str, State]:
    """Return the kind and the state that `write_state` stored, migrated to the current format."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    with _reporting_damage(path), safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    return _verified(metadata, arrays, path)


def parse_state(content: bytes, source: str) -> tuple[str, State]:
    """Parse the bytes from `state_bytes` and return the kind and the state, like `read_state`."""
    with _reporting_damage(source):
        arrays = safetensors.numpy.load(content)
        header_size = int.from_bytes(content[:8], "little")  # safetensors gives only a file's metadata
        metadata = json.loads(content[8 : 8 + header_size])["__metadata__"]
    return _verified(metadata, arrays, source)


def _verified(metadata: Any, arrays: dict[str, np.ndarray], source: Path | str) -> tuple[str, State]:
    with _reporting_damage(source):
        header = json.loads(metadata[_HEADER_KEY])
        version = header["format"]
        if version <= FORMAT and (version < 1 or header["sha256"] != _checksum(header["body"], arrays)):
            raise ValueError
    if version > FORMAT:
        raise newer_format(source, version, FORMAT)
    kind, state = unpack_state(header["body"], arrays)
    return kind, migrated(kind, state, version)


@contextmanager
def _reporting_damage(source: Path | str) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{source}: the file is damaged, or manyarms did not write it.") from None


def unpack_state(text: str, arrays: dict[str, np.ndarray]) -> tuple[str, State]:
    """Rebuild the kind and the state from what `pack_state` returned."""
    body = json.loads(text)
    for name, (*parents, last) in body["arrays"].items():
        holder = body["state"]
        for key in parents:
            holder = holder[key]
        holder[last] = arrays[name]
    return body["kind"], body["state"]


def _checksum(body: str, arrays: dict[str, np.ndarray]) -> str:
    hashed = hashlib.sha256(body.encode())
    for name in sorted(arrays):
        hashed.update(f"{name}{arrays[name].dtype}{arrays[name].shape}".encode())
        hashed.update(arrays[name].reshape(-1).data)
    return hashed.hexdigest()
