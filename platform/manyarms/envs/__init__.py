"""Bandit problems as Gymnasium environments. Importing this registers the synthetic ones."""

import gymnasium

from manyarms.envs._base import (
    BanditEnv,
    LinearBanditEnv,
    ParametricBanditEnv,
    TableBanditEnv,
    WheelBanditEnv,
)

__all__ = ["BanditEnv", "LinearBanditEnv", "ParametricBanditEnv", "TableBanditEnv", "WheelBanditEnv"]

for _name in ("Linear", "Parametric", "Wheel"):
    gymnasium.register(
        f"manyarms/{_name}-v0",
        f"manyarms.envs:{_name}BanditEnv",
        order_enforce=False,
        disable_env_checker=True,
    )
