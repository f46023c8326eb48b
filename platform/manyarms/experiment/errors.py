"""The module that older pickles name for the errors in `manyarms.errors`."""

from manyarms.errors import InputError, RunError, SettingError, WorkerLost, WriteError

__all__ = ["InputError", "RunError", "SettingError", "WorkerLost", "WriteError"]
