"""The benchmark of knobs_xz.yaml. It compresses some of Python's own source as the environment says."""

import lzma
import os
import time
from pathlib import Path

NUMBERS = ("dict_size", "nice_len", "depth", "lc", "pb")

if __name__ == "__main__":
    options = {name: int(os.environ[f"KNOB_{name.upper()}"]) for name in NUMBERS}
    options["mode"] = getattr(lzma, f"MODE_{os.environ['KNOB_MODE']}")
    options["mf"] = getattr(lzma, f"MF_{os.environ['KNOB_MATCH_FINDER']}")
    text = b"".join(file.read_bytes() for file in sorted(Path(lzma.__file__).parent.glob("[a-f]*.py")))
    began = time.process_time()
    packed = lzma.compress(text, filters=[{"id": lzma.FILTER_LZMA2, **options}])
    print(f"size {len(packed):,} bytes\ntime {1000 * (time.process_time() - began):.1f} ms")
