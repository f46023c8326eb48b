"""What the site needs beyond `docs/`: the README as its first page, and an entry for every public name."""

import importlib
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    for source, page in (("README.md", "index.md"), ("CONTRIBUTING.md", "CONTRIBUTING.md")):
        text = (_ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- public names of (\S+) -->", lambda found: _entries(found[1]), markdown)


def _entries(package: str) -> str:
    module = importlib.import_module(package)
    homes = {name: getattr(module, name).__module__ for name in module.__all__}
    return "\n".join(
        f"::: {home}.{name}\n    options: {{heading: {name}, toc_label: {name}}}\n"
        for name, home in homes.items()
    )
