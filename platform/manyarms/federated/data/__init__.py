"""Where a federation's rows come from."""

from pathlib import Path

from manyarms.federated.data.clients import from_factory
from manyarms.federated.data.federation import Federation
from manyarms.federated.data.folders import from_folder
from manyarms.federated.data.lazy_datasets import from_client_factory
from manyarms.federated.data.leaf import from_leaf
from manyarms.federated.data.plays import from_play
from manyarms.federated.data.settings import FederationData
from manyarms.federated.data.tables import from_table


def load_federation(data: FederationData, seed: int, folder: Path) -> Federation:
    """Read the data and split it. `folder` is where a factory's module is looked for first."""
    if data.factory is not None:
        return (from_factory if data.clients is None else from_client_factory)(data, seed, folder)
    if data.leaf is not None:
        return from_leaf(data, seed)
    if data.folder is not None:
        return from_folder(data, seed)
    return from_table(data, seed) if data.play is None else from_play(data, seed)
