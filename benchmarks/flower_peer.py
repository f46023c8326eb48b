"""Flower's side of `fedex_speed`, run in Flower's own environment. It prints each round's mean loss."""

import functools
import json
import sys
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.nn.functional import cross_entropy

from benchmarks import fedex_work

client_app = ClientApp()


@functools.cache
def cached(name: str) -> tuple[torch.nn.Module, list[dict[str, Any]]]:
    torch.set_num_threads(1)
    shards = fedex_work.clients(fedex_work.CLIENTS, name)
    tensors = [{part: tuple(map(torch.from_numpy, rows)) for part, rows in shard.items()} for shard in shards]
    return fedex_work.network(name), tensors


@client_app.train()
def train(message: Message, context: Context) -> Message:
    model, shards = cached(message.content["config"]["model"])
    shard = shards[int(context.node_config["partition-id"])]
    x, y = shard["train"]
    validation_x, validation_y = shard["validation"]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    with torch.no_grad():
        before = cross_entropy(model(validation_x), validation_y).item()
    optimiser = torch.optim.SGD(model.parameters(), lr=fedex_work.LR)
    for batch in torch.randperm(len(y)).split(fedex_work.BATCH_SIZE):
        optimiser.zero_grad()
        cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
    with torch.no_grad():
        after = cross_entropy(model(validation_x), validation_y).item()
    metrics = MetricRecord({"before": before, "after": after, "num-examples": len(y)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )


def main(name: str, rounds: int) -> None:
    server_app = ServerApp()
    clients = fedex_work.CLIENTS

    @server_app.main()
    def serve(grid: Grid, _context: Context) -> None:
        everyone = {"min_train_nodes": clients, "min_available_nodes": clients}
        result = FedAvg(fraction_evaluate=0.0, **everyone).start(
            grid,
            ArrayRecord(fedex_work.network(name).state_dict()),
            rounds,
            train_config=ConfigRecord({"model": name}),
        )
        losses = [metrics["before"] for metrics in result.train_metrics_clientapp.values()]
        print(json.dumps({"losses": losses}))

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"address": "local", "num_cpus": 2, "include_dashboard": False},
    }
    run_simulation(server_app, client_app, clients, backend_config=backend)


if __name__ == "__main__":
    # Imported under its own name, the module and its cache stay in each actor from one message to the next.
    from benchmarks import flower_peer

    flower_peer.main(sys.argv[1], int(sys.argv[2]))
