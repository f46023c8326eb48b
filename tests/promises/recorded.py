"""Values that a release computed: small seeded runs, and the choices of saved objects after loading.

`python -m tests.promises.recorded` records those that `recorded/` lacks, and never replaces one.
"""

import json
import math
import shutil
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np

import manyarms
from tests.promises.samples import RUNS, STORED, TABLE, VISITORS, X
from tests.support import FEDEX

RECORDED = Path(__file__).with_name("recorded")

_DIGITS = {"job": "bandit", "data": {"builtin": "digits"}, "steps": 400}
_WHEEL = {"job": "bandit", "data": {"env": "manyarms/Wheel-v0"}, "steps": 300}
_CANDIDATES = {"env": "manyarms/Parametric-v0", "options": {"candidates": 6, "user_features": 2}}
_LOG = {"log": "rows.csv", "context": ["x", "colour"]}
EXPERIMENTS = {
    "bandit-table": RUNS["bandit"] | {"steps": 150},
    "bandit-ucb": _DIGITS,
    "bandit-thompson": _DIGITS | {"seed": 3, "policy": {"kind": "thompson", "epsilon": 0.1}},
    "bandit-batches": _DIGITS | {"batch": 8, "policy": {"kind": "greedy"}},
    "bandit-forgetting": _DIGITS | {"policy": {"forgetting": 0.99}},
    "bandit-on-workers": _DIGITS | {"workers": 2, "sync_every": 20},
    "bandit-wheel": _WHEEL | {"seed": 1},
    "bandit-episodic": _WHEEL | {"policy": {"kind": "episodic", "alpha": 4}},
    "bandit-candidates": {"job": "bandit", "data": _CANDIDATES, "steps": 200, "policy": {"kind": "thompson"}},
    "fedex-table": RUNS["fedex"],
    "fedex-digits": FEDEX | {"availability": {"drop_out": 0.2}, "server": {"momentum": 0.5}},
    "fedex-on-workers": FEDEX | {"workers": 2},
    "fedex-personalised": FEDEX | {"fedex": {"psn": True}, "evaluation": {"finetune": True}},
    "evaluate-fitted": {"job": "evaluate", "data": _LOG, "target": {"kind": "ucb", "epsilon": 0.1}},
    "evaluate-constant": {"job": "evaluate", "data": _LOG, "target": {"kind": "constant", "arm": 1}},
    "knobs": RUNS["knobs"] | {"trials": 30},
    "offline-cql": RUNS["offline"],
    "offline-bcq": RUNS["offline"] | {"algorithm": {"kind": "bcq", "hidden": [4]}},
    "offline-bc": RUNS["offline"] | {"algorithm": {"kind": "bc", "hidden": [4]}},
    "episodic": RUNS["episodic"],
}

# A later release may search in another order. This run tries every level, so its winner is fixed.
_KNOBS_KEYS = ("improved", "improvement", "best_config", "best_value", "baseline_config", "baseline_value")


def _result(name):
    Path("rows.csv").write_text(TABLE)
    Path("level").write_text("5\n")
    result = manyarms.run(EXPERIMENTS[name], out="run", progress=False)
    keys = _KNOBS_KEYS if result["job"] == "knobs" else result.keys() - {"timing"}
    return {key: result[key] for key in sorted(keys)}


def _play(bandit, contexts):
    arms = []
    for step, context in enumerate(contexts):
        arms.append(bandit.choose(context))
        bandit.learn(context, arms[-1], math.sin(step))
    return arms


def _discrete(bandit):
    return {"arms": _play(bandit, VISITORS * 4), "ranking": bandit.rank(VISITORS)}


def _parametric(bandit):
    chosen = []
    for step in range(24):
        candidates = np.roll(X, step, axis=0) * math.cos(step)
        chosen.append(bandit.choose(candidates))
        bandit.learn(candidates[chosen[-1]], math.sin(step))
    return chosen


def _fedex(policy, **clients):
    drawn = []
    for after in X[3:]:
        drawn.append([policy.sample(client).arms for client in range(3)])
        policy.update(drawn[-1], [2.0] * 3, after + 1, [5] * 3, **clients)
    return {"arms": drawn, "best": policy.best_config}


def _memory(memory):
    slots = memory.add(X[:3] + 0.5, X[:3, 1])
    return {"slots": slots, "nearest": memory.query(X, k=2).indices, "sample": memory.sample(3)}


def _memories(memories):
    memories.add(X[:4] + 0.5, [0, 1, 1, 0], X[:4, 1])
    return [memories.query(X, action, k=2).values for action in range(2)]


def _actions(policy):
    return policy.act(np.sin(np.arange(160.0) ** 2).reshape(40, 4) / 5)


CHOICES = {
    "DiscreteBandit": _discrete,
    "ParametricBandit": _parametric,
    "EpisodicBandit": lambda bandit: _play(bandit, np.vstack([X, -X, X / 2])),
    "FedExPolicy": _fedex,
    "PFedExPolicy": partial(_fedex, clients=[0, 1, 2]),
    "KnobTuner": lambda tuner: {"trials": tuner.trials, "best": tuner.best_config},
    "NeuralDictionary": _memory,
    "NeuralDictionarySet": _memories,
    "EpisodicPolicy": _actions,
    "OfflinePolicy": _actions,
}
"""For each saved class, what a program goes on to do with it."""


def _choices(name):
    return CHOICES[name](manyarms.load(STORED / f"saved-{name}-1" / "saved.safetensors"))


def _live_decisions():
    shutil.copy(STORED / "store-1" / "live.sqlite", ".")
    decisions = []
    with manyarms.LiveBandit("live.sqlite") as live:
        for step, visitor in enumerate(VISITORS * 3):
            decision = live.decide(visitor)
            live.reward(decision.id, math.sin(step))
            decisions.append([decision.arm, decision.propensity])
    return decisions


def _resumed(name):
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    result = manyarms.resume("run", progress=False)
    return {key: value for key, value in result.items() if key != "timing"}


RECORDINGS = {
    **{f"run-{name}": partial(_result, name) for name in EXPERIMENTS},
    **{f"resumed-{kind}": partial(_resumed, f"run-{kind}-1") for kind in RUNS if kind != "knobs"},
    **{f"choices-{name}": partial(_choices, name) for name in CHOICES},
    "choices-LiveBandit": _live_decisions,
}
"""By the name of its file, how to compute each value in an empty working directory."""


def as_json(value):
    return json.dumps(value, default=lambda array: array.tolist())


if __name__ == "__main__":
    RECORDED.mkdir(exist_ok=True)
    for name, compute in RECORDINGS.items():
        if not (file := RECORDED / f"{name}.json").exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                file.write_text(as_json(compute()) + "\n")
