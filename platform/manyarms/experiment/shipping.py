"""Carrying the user's files to a machine that does not have them."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_stand_ins: dict[Path, Path] = {}


def local(path: Path) -> Path:
    """Where this machine has the file or folder that is at `path` on the driver's."""
    return _stand_ins.get(path, path)


@dataclass(frozen=True)
class Shipment:
    files: dict[Path, bytes]

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Shipment":
        return cls({path: local(path).read_bytes() for path in paths})

    def install(self, scratch: Path) -> None:
        """Unless this machine has the same files already, put copies under `scratch` for `local` to find."""
        if all(
            local(path).is_file() and local(path).read_bytes() == data for path, data in self.files.items()
        ):
            return
        root = Path(tempfile.mkdtemp(prefix="manyarms-", dir=scratch))
        for path, data in self.files.items():
            copy = root / path.relative_to(path.anchor)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            _stand_ins.update(zip((path, *path.parents), (copy, *copy.parents), strict=False))
