"""The actor through which trials, wherever they run, reach their folders on the driver's disk."""

from pathlib import Path
from typing import Any

from manyarms.tune.transfer import read_files, write_files


class FolderStore:
    def read(self, folder: Path) -> dict[str, bytes]:
        return read_files(folder)

    def write(self, folder: Path, files: dict[str, bytes]) -> None:
        write_files(folder, files)


def start_folder_store() -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # It has no state, and its calls may safely be repeated.
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 3, "scheduling_strategy": here}
    return ray.remote(FolderStore).options(**options).remote()
