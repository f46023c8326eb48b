"""Reading the clients' rows from any source, and splitting them."""

from manyarms.federated.data.clients import from_archives, from_factory
from manyarms.federated.data.corpora import from_leaf, from_play
from manyarms.federated.data.encoding import Refit
from manyarms.federated.data.federation import Federation
from manyarms.federated.data.folders import ClientFiles, reads_lazily
from manyarms.federated.data.settings import FederationData
from manyarms.federated.data.tables import from_table, from_tables
from manyarms.federated.user_code import UserCode


def load_federation(
    data: FederationData, seed: int, code: UserCode, refit: Refit | None = None
) -> Federation:
    """Read and check the data that the settings name, and split each client's rows."""
    if data.factory is not None:
        return from_factory(data, seed, code)
    if data.leaf is not None:
        return from_leaf(data, seed)
    if data.play is not None:
        return from_play(data, seed)
    if data.folder is None:
        return from_table(data, seed, refit)
    files = ClientFiles.of(data.folder, data.version)
    lazy = reads_lazily(data.folder, data.lazy)
    if files.are_archives:
        return from_archives(files, data, seed, lazy=lazy)
    return from_tables(files, data, seed, refit, lazy=lazy)
