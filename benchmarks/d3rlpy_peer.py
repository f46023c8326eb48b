"""d3rlpy's side of `offline_speed`. For each line `learner batch log` on standard input, it prints a rate."""

import sys
import time

import d3rlpy
import numpy as np
import torch


def rate(kind: str, batch: int, dataset: d3rlpy.dataset.MDPDataset, updates: int) -> float:
    encoder = d3rlpy.models.VectorEncoderFactory([64, 64])
    shared = {"encoder_factory": encoder, "batch_size": batch, "learning_rate": 1e-3}
    encoders = {f"{network}_encoder_factory": encoder for network in ("actor", "critic", "value")}
    config = {
        "cql": d3rlpy.algos.DiscreteCQLConfig(target_update_interval=100, **shared),
        "bcq": d3rlpy.algos.DiscreteBCQConfig(target_update_interval=100, **shared),
        "bc": d3rlpy.algos.DiscreteBCConfig(**shared),
        "iql": d3rlpy.algos.IQLConfig(batch_size=batch, **encoders),
    }[kind]
    times: list[float] = []
    config.create(device="cpu:0").fit(
        dataset,
        n_steps=updates,
        n_steps_per_epoch=updates,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: times.append(time.process_time()),
    )
    return (updates - 1) / (times[-1] - times[0])


def main() -> None:
    torch.set_num_threads(1)
    for line in sys.stdin:
        kind, batch, file = line.strip().split(maxsplit=2)
        log = np.load(file)
        dataset = d3rlpy.dataset.MDPDataset(
            *(log[name] for name in ("observations", "actions", "rewards", "terminals", "timeouts"))
        )
        print(f"rate {rate(kind, int(batch), dataset, int(sys.argv[1]))}", flush=True)


if __name__ == "__main__":
    main()
