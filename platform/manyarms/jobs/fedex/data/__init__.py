"""Where a federation's rows come from."""

from pathlib import Path

from manyarms.jobs.fedex.data.factories import from_factory
from manyarms.jobs.fedex.data.federation import Federation
from manyarms.jobs.fedex.data.plays import from_play
from manyarms.jobs.fedex.data.settings import FederationData
from manyarms.jobs.fedex.data.tables import from_table


def load_federation(data: FederationData, seed: int, folder: Path) -> Federation:
    if data.factory is not None:
        return from_factory(data, seed, folder)
    return from_table(data, seed) if data.play is None else from_play(data, seed)
