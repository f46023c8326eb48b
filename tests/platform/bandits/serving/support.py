import os
import re
import subprocess
import sys
from contextlib import contextmanager

KEY = "the-key"
ADMIN_KEY = "the-admin-key"
ACTIONS = [{"id": name, "features": [{"price": 10.0 * n}, {"tags": ["red"]}]} for n, name in enumerate("abc")]
SLOTS = [{"id": "hero", "baselineAction": "a"}, {"id": "side", "baselineAction": "b"}]


@contextmanager
def serving(*arguments, store="store.sqlite", key=KEY, python=sys.executable):
    """A real `manyarms serve` on a free port: its process and its address."""
    command = [python, "-m", "manyarms", "serve", store, "--port", "0", *arguments]
    variables = os.environ | {"MANYARMS_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            yield server, re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()
