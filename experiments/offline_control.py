"""The controller whose steps, mixed with random ones, make the log of offline_control.yaml."""

import numpy as np


def swing_up(observations: np.ndarray) -> np.ndarray:
    """Pump energy into the pendulum, and hold it once it is near the top."""
    cosine, sine, speed = observations.T
    missing_energy = 1 - cosine - speed**2 / 30
    pump = np.where(speed >= 0, 8, -8) * missing_energy
    hold = -10 * np.arctan2(sine, cosine) - 2 * speed
    return np.where(cosine > 0.85, hold, pump).clip(-2, 2)[:, None]
