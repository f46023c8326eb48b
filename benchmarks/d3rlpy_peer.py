"""d3rlpy's side of `offline_speed`. For each learner named on standard input, it prints its rate."""

import sys
import time

import d3rlpy
import numpy as np
import torch


def rate(kind: str, dataset: d3rlpy.dataset.MDPDataset, updates: int) -> float:
    shared = {
        "encoder_factory": d3rlpy.models.VectorEncoderFactory([64, 64]),
        "batch_size": 64,
        "learning_rate": 1e-3,
    }
    config = {
        "cql": d3rlpy.algos.DiscreteCQLConfig(target_update_interval=100, **shared),
        "bcq": d3rlpy.algos.DiscreteBCQConfig(target_update_interval=100, **shared),
        "bc": d3rlpy.algos.DiscreteBCConfig(**shared),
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
    log = np.load(sys.argv[1])
    dataset = d3rlpy.dataset.MDPDataset(
        *(log[name] for name in ("observations", "actions", "rewards", "terminals", "timeouts"))
    )
    for kind in sys.stdin:
        print(f"rate {rate(kind.strip(), dataset, int(sys.argv[2]))}", flush=True)


if __name__ == "__main__":
    main()
