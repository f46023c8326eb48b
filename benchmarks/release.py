"""Release 0.1 as a peer, taken from the repository's history."""

import os
import subprocess
from pathlib import Path

RELEASE = "e70e983"


def release_environment(folder: Path) -> dict[str, str]:
    """Unpack the release in a folder, and return the environment in which Python imports it."""
    command = ["git", "archive", RELEASE, "platform", "models"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True).stdout
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
    return os.environ | {"PYTHONPATH": f"{folder / 'platform'}{os.pathsep}{folder / 'models'}"}
