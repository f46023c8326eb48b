import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from numba.core import caching

def read_only(locator):
    raise OSError

caching.InTreeCacheLocator.ensure_cache_path = caching.UserWideCacheLocator.ensure_cache_path = read_only

import numpy as np
from manyarms_models.bandits.exploration import unique_argmax
print(unique_argmax(np.arange(3.0)), sum(unique_argmax.stats.cache_hits.values()))
"""


@pytest.mark.parametrize(("mode", "hits"), [(0o700, "1"), (0o777, "0")])
def test_a_read_only_installation_compiles_once_but_trusts_no_shared_folder(tmp_path, mode, hits):
    folder = Path(tmp_path, f"manyarms-numba-{os.getuid()}")
    folder.mkdir()
    folder.chmod(mode)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", PROGRAM]
    outputs = [
        subprocess.check_output(command, env=environment | {"TMPDIR": str(tmp_path)}, text=True)
        for _ in range(2)
    ]
    assert [output.split() for output in outputs] == [["2", "0"], ["2", hits]]
