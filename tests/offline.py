"""Small problems with known answers, for the offline trainer's tests."""

import gymnasium
import numpy as np
from gymnasium import spaces

from manyarms import Transitions

LENGTH = 4
CELLS = np.eye(LENGTH, dtype=np.float32)


class Corridor(gymnasium.Env):
    """Action 1 walks on, and leaving the last cell pays 1. Action 0 ends the episode at once, for 0.1."""

    observation_space = spaces.Box(0, 1, (LENGTH,))
    action_space = spaces.Discrete(2)

    def __init__(self, noise=0.0):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return CELLS[0], {}

    def step(self, action):
        self.cell += action
        reward = float(self.cell == LENGTH) if action else 0.1
        reward += self.noise * self.np_random.normal()
        return CELLS[self.cell % LENGTH], reward, not action or self.cell == LENGTH, False, {}


def corridor_log(episodes=300, onward=0.6, seed=0):
    rng = np.random.default_rng(seed)
    env = Corridor()
    steps = []
    for _ in range(episodes):
        seen = env.reset()[0]
        ended = False
        while not ended:
            action = int(rng.random() < onward)
            following, reward, ended, *_ = env.step(action)
            steps.append((seen, action, np.float32(reward), following, ended, False))
            seen = following
    return Transitions(*map(np.array, zip(*steps, strict=True)))


class Always:
    def __init__(self, action):
        self.action = action

    def act(self, observations):
        return np.full(len(observations), self.action)
