"""The benchmark of knobs_atune.yaml. It compresses some of Python's own source as knobs_atune.conf says."""

import bz2
import lzma
import time
import zlib
from pathlib import Path

UPLOAD_BYTES_A_SECOND = 500_000
CODECS = {
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "lzma": lambda data, level: lzma.compress(data, preset=level),
}

if __name__ == "__main__":
    settings = dict(line.split("=") for line in Path("knobs_atune.conf").read_text().split())
    text = b"".join(file.read_bytes() for file in sorted(Path(bz2.__file__).parent.glob("[a-f]*.py")))
    began = time.perf_counter()
    packed = CODECS[settings["codec"]](text, int(settings["level"]))
    seconds = time.perf_counter() - began + len(packed) / UPLOAD_BYTES_A_SECOND
    print(f"seconds {seconds:.4f}\nratio {len(text) / len(packed):.4f}")
