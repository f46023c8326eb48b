"""Test accuracy on `experiments/fedex.yaml`, with the defaults and with each part of them taken away."""

import statistics

from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS, result_of

SEEDS = range(10)
VARIANTS = {
    "the defaults": {},
    "no norm guard": {"norm_guard": False},
    "the guard, but choices stay uniform": {"fedex.sched": "constant", "fedex.eta0": 1e-300},
    "FederatedScope's defaults": {"norm_guard": False, "fedex.sched": "auto", "fedex.first_baseline": "zero"},
}


def main() -> None:
    accuracies = {
        name: [
            result_of(EXPERIMENTS / "fedex.yaml", {"seed": seed, "workers": 0, **overrides})["test_accuracy"]
            for seed in SEEDS
        ]
        for name, overrides in VARIANTS.items()
    }
    rows = [[name, f"{statistics.mean(runs):.3f}", f"{min(runs):.3f}"] for name, runs in accuracies.items()]
    print_table(f"Test accuracy over {len(SEEDS)} seeds", ["settings", "mean", "worst"], rows)


if __name__ == "__main__":
    main()
