"""Build the manual as a site in `site/`, which also works from the disk and without a network."""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
_FROM_THE_ROOT = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}


_START_WORKER = """\
if (location.protocol === "file:") {
  const source = URL.createObjectURL(new Blob([%s]));
  window.Worker = class extends Worker { constructor() { super(source); } };
}
"""


def build() -> None:
    _gather(ROOT / "build" / "pages")
    subprocess.run([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT, check=True)
    # A browser starts no worker from a file, and Zensical's own remedy is a script from the internet.
    (worker,) = ROOT.glob("site/assets/javascripts/workers/search.*.js")
    script = _START_WORKER % json.dumps(worker.read_text(encoding="utf-8"))
    (ROOT / "site" / "iframe-worker.js").write_text(script, encoding="utf-8")


def _gather(folder: Path) -> None:
    """Copy the pages, and give the API reference an entry for every public name."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", folder)
    for source, page in _FROM_THE_ROOT.items():
        shutil.copyfile(ROOT / source, folder / page)
    for path in folder.glob("*.md"):
        text = re.sub(r"\]\((docs|\.\.)/", "](", path.read_text(encoding="utf-8"))
        text = re.sub(r"<!-- entry of (\S+) -->", lambda marker: _entry(marker[1]), text)
        path.write_text(re.sub(r"<!-- public names of (\S+) -->", _entries, text), encoding="utf-8")


def _entries(marker: re.Match[str]) -> str:
    module = importlib.import_module(marker[1])
    return "\n".join(_entry(f"{getattr(module, name).__module__}.{name}") for name in module.__all__)


def _entry(path: str) -> str:
    name = path.rpartition(".")[2]
    return f"::: {path}\n    options: {{heading: {name}, toc_label: {name}}}\n"


if __name__ == "__main__":
    build()
