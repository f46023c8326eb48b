"""Writes the made-up log that the shipped evaluation examples read."""

import numpy as np
import pandas as pd

from benchmarks.runs import EXPERIMENTS

ROWS = 4000
STORIES = np.array(["news", "sport", "music"])
CHANCES = np.array([0.5, 0.3, 0.2])


def main() -> None:
    rng = np.random.default_rng(0)
    age = rng.integers(18, 70, ROWS)
    phone = rng.random(ROWS) < 0.6
    in_season = np.arange(ROWS) < 0.4 * ROWS  # after which sport on the phone falls out of favour
    appeal = np.column_stack([(age - 10) / 150, 0.1 + 0.5 * phone * in_season, (75 - age) / 110])
    shown = rng.choice(len(STORIES), ROWS, p=CHANCES)
    log = {
        "age": age,
        "device": np.where(phone, "phone", "desktop"),
        "story": STORIES[shown],
        "click": (rng.random(ROWS) < appeal[np.arange(ROWS), shown]).astype(int),
        "propensity": CHANCES[shown],
    }
    pd.DataFrame(log).to_csv(EXPERIMENTS / "evaluate_clicks.csv", index=False)


if __name__ == "__main__":
    main()
