"""The summary and the figures of an episodic-control run."""

from manyarms.core.job import Metrics, Result
from manyarms.reports.figures import Figure, Lines
from manyarms.reports.reporter import Reporter, Score

_MAX_LINES = 12
_TRAINING = "while exploring"


def answer(result: Result) -> str:
    after = f"After {result['steps']:,} steps, the best policy earns a mean return of"
    if "confirmed_reward" not in result:
        return f"{after} {result['best_reward']:.4g}, which was not confirmed on fresh episodes."
    return f"{after} {result['confirmed_reward']:.4g} on {result['confirmed_episodes']:,} fresh episodes."


def score(result: Result) -> Score:
    return Score("confirmed_reward" if "confirmed_reward" in result else "best_reward", "max")


def summary(result: Result) -> dict[str, str]:
    return {
        "Environment": result["data"],
        "Steps": f"{result['steps']:,}, in which {result['episodes']:,} episodes ended",
        "Best reward": f"{result['best_reward']:.4g} ± {result['best_reward_std']:.3g} "
        f"at step {result['best_step']:,}",
        **confirmation(result),
        "Last reward": f"{result['reward']:.4g}",
        "Memory": f"{sum(result['entries'].values()):,} entries",
    }


def confirmation(result: Result) -> dict[str, str]:
    if "confirmed_reward" not in result:  # a trial that a scheduler stopped
        return {}
    mean = result["confirmed_reward"]
    deviation = result["confirmed_reward_std"]
    return {
        "Confirmed reward": f"{mean:.4g} ± {deviation:.3g} on {result['confirmed_episodes']:,} fresh episodes"
    }


def figures(rows: list[Metrics]) -> list[Figure]:
    steps = [row["step"] for row in rows]

    def column(key: str) -> list[float | None]:
        return [row[key] for row in rows]

    best = max(reversed(rows), key=lambda row: row["reward"])
    actions = rows[-1]["entries"]
    entries = {f"action {action}": [row["entries"][action] for row in rows] for action in actions}
    if len(actions) > _MAX_LINES:
        entries = {"all actions": [sum(row["entries"].values()) for row in rows]}
    return [
        Lines(
            "Return",
            "The greedy policy at each evaluation, and the training episodes since the one before.",
            "step",
            "mean return",
            steps,
            {"greedy": column("reward"), _TRAINING: column("train_reward")},
            references=(_TRAINING,),
            marks={"best": (best["step"], best["reward"])},
        ),
        Lines(
            "Memory",
            "A line flattens when new keys merge into old ones, or when that memory is full.",
            "step",
            "entries",
            steps,
            entries,
        ),
        Lines(
            "Loss",
            "The error with which a step's neighbours predict its return. It can grow as the returns do.",
            "step",
            "mean squared error",
            steps,
            {"loss": column("loss")},
        ),
        Lines(
            "Exploration",
            "The share of training actions that are random.",
            "step",
            "ε",
            steps,
            {"ε": column("epsilon")},
        ),
    ]


REPORTER = Reporter(answer=answer, summary=summary, figures=figures, winner_summary=confirmation, score=score)
