"""The client's side of both strategies."""

import math
from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict


def client_reply(
    message: Message,
    *,
    train: Callable[[ArrayRecord, dict[str, Any]], ArrayRecord],
    validate: Callable[[ArrayRecord], float],
    training_rows: int,
    validation_rows: int,
) -> Message:
    """Answer a training message from either strategy. Call it in your `ClientApp`'s train function.

    Args:
        message: The message that the function received.
        train: `train(arrays, config)` trains from those weights and gives the new ones. `config` holds the
            server's `train_config`, the hyperparameters chosen for this client, and `server-round`.
        validate: `validate(arrays)` gives the mean loss of those weights on the client's validation rows.
        training_rows: How many rows `train` uses: the client's weight in the average.
        validation_rows: How many rows `validate` uses. With 0, it is never called.

    Returns:
        The reply to send.
    """

    def loss(arrays: ArrayRecord) -> float:
        return float(validate(arrays)) if validation_rows else math.nan

    received = message.content.array_records
    losses = {f"{name}-loss": loss(received[name]) for name in ("arrays", "averaged") if name in received}
    reply = RecordDict()
    if "config" in message.content:  # without one, the server only wants the losses
        reply["arrays"] = train(received["arrays"], dict(message.content.config_records["config"]))
        losses["trained-loss"] = loss(reply.array_records["arrays"])
    counts = {"num-examples": int(training_rows), "num-validation-examples": int(validation_rows)}
    reply["metrics"] = MetricRecord({**losses, **counts})
    return Message(reply, reply_to=message)
