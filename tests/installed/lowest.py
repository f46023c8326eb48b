"""Print pip constraints that hold each dependency of the package and its extras to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
(in_all,) = re.findall(r"\[(.*)\]", extras["all"][0])
for requirement in project["dependencies"] + [each for name in in_all.split(",") for each in extras[name]]:
    name, lowest = re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement).groups()
    print(f"{name}=={lowest}")
