"""FedEx inside a training loop that knows nothing of manyarms: `python fedex_own_loop.py`.

The three lines marked with an arrow are all that it adds to federated averaging.
"""

import numpy as np

from manyarms import FedExPolicy


def loss(weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean((x @ weights - y) ** 2))


def train(weights: np.ndarray, x: np.ndarray, y: np.ndarray, lr: float, steps: int) -> np.ndarray:
    for _ in range(steps):
        weights = weights - lr * 2 * x.T @ (x @ weights - y) / len(y)
    return weights


def main() -> None:
    rng = np.random.default_rng(0)
    truth = rng.normal(size=10)
    weights = np.zeros(10)
    inputs = rng.normal(size=(20, 100, 10))
    clients = [(x, x @ (truth + 0.3 * rng.normal(size=10))) for x in inputs]

    policy = FedExPolicy({"lr": [0.001, 0.01, 0.1], "steps": [1, 5]}, seed=0)  # <-
    for _ in range(30):
        arms = []
        before = []
        after = []
        models = []
        for number, (x, y) in enumerate(clients):
            draw = policy.sample(number)  # <-
            models.append(train(weights, x[:80], y[:80], **draw.config))
            arms.append(draw.arms)
            before.append(loss(weights, x[80:], y[80:]))
            after.append(loss(models[-1], x[80:], y[80:]))
        policy.update(arms, before, after, counts=[20] * len(clients))  # <-
        weights = np.mean(models, axis=0)
    print(f"The likeliest configuration is {policy.best_config}, at {policy.mle:.0%}.")


if __name__ == "__main__":
    main()
