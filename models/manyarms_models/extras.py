"""Importing optional dependencies, with an error that names the extra to install."""

import importlib
from types import ModuleType

_EXTRAS = {
    "faiss": "faiss",
    "flwr": "flower",
    "h5py": "hdf5",
    "httptools": "serve",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "opacus": "privacy",
    "openpyxl": "xlsx",
    "prometheus_client": "serve",
    "psycopg": "postgres",
    "starlette": "serve",
    "uvicorn": "serve",
}


class MissingExtra(ValueError):
    """A feature needs an optional library that is not installed. The message gives the install command."""


def optional(module: str, purpose: str) -> ModuleType:
    """Import a module, or raise `MissingExtra`. `purpose` starts the message, as in "Reading rows.xlsx"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise MissingExtra(
            f"{purpose} needs {module}. Install it with: pip install 'manyarms[{_EXTRAS[module]}]'"
        ) from None
