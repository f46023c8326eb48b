"""A federation from a folder with a file for each client: all tables, or all npz archives."""

import numpy as np

from manyarms.errors import SettingError
from manyarms.federated.data.client_files import KEY, ClientFiles
from manyarms.federated.data.federation import Federation, Split
from manyarms.federated.data.lazy_datasets import DatasetLoader
from manyarms.federated.data.lazy_tables import from_tables
from manyarms.federated.data.settings import FederationData, reads_lazily
from manyarms.federated.data.tables import from_labelled
from manyarms.tables.labelled import Labelled


def from_folder(data: FederationData, seed: int) -> Federation:
    """A client is named after its file. A large folder stays on the disk."""
    assert data.folder is not None
    files = ClientFiles.of(data.folder)
    is_lazy = reads_lazily(data.folder, files.files, data.lazy)
    everyone = range(len(files.names))
    if files.are_archives:
        data.forbid("sheet", "categorical", "standardize", because="only tables take it")
        loader = DatasetLoader(files.read_archive, files.names, data, seed, KEY)
        if is_lazy:
            return loader.survey(data.folder.name)
        rows, shards = loader.collect(list(everyone))
        return rows.federation(Split.of(shards, data, seed), files.names, data.folder.name)
    if data.label is None and data.target is None:
        raise SettingError("data", "name the column to predict, as label or as target.")
    if is_lazy:
        return from_tables(files, data, seed)
    table, lengths = files.read_tables(everyone, data.sheet)
    labelled = Labelled.load(data, {"label": data.label, "target": data.target}, table)
    return from_labelled(labelled, data, seed, (np.repeat(everyone, lengths), files.names))
