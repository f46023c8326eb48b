"""FedEx and the one-run tuner as Flower strategies, and the client's side of them.

Both are subclasses of `flwr.serverapp.strategy.FedAvg`, whose sampling and federated evaluation they keep.
"""

from manyarms_models.extras import optional

optional("flwr", "manyarms.interop.flower")

from manyarms.interop.flower._client import client_reply  # noqa: E402
from manyarms.interop.flower._strategies import AutoStrategy, FedExStrategy  # noqa: E402

__all__ = ["AutoStrategy", "FedExStrategy", "client_reply"]
