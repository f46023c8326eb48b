"""The summary and the figures of a FedEx run."""

from manyarms.experiment.figures import Figure, Lines, Series, Shares
from manyarms.experiment.job import Metrics, Result


def summary(result: Result) -> dict[str, str]:
    lines = {"Data": result["data"], "Rounds": f"{result['rounds']:,}"}
    if result["test_loss"] is None:
        lines["Test loss"] = "not finite: the model diverged. Lower the largest lr, or use the norm guard."
    elif result["test_accuracy"] is None:
        lines["Test RMSE"] = f"{result['test_rmse']:.4g} (squared error {result['test_loss']:.4g})"
    else:
        lines["Test accuracy"] = f"{result['test_accuracy']:.3f} (loss {result['test_loss']:.4g})"
    lines["Likeliest config"] = _listed(result["best_config"])
    lines["Its probability"] = f"{result['mle']:.0%} (entropy {result['entropy']:.3f} nats)"
    if result["usual_config"] != result["best_config"]:
        lines["Likeliest on average"] = _listed(result["usual_config"])
    lines["Client updates"] = (
        f"{result['updates']:,}, of which {result['dropped_updates']:,} dropped by the norm guard "
        f"and {result['diverged_updates']:,} not finite"
    )
    if small := result["clients_without_validation"]:
        lines["Too small to validate"] = (
            f"{small:,} of {result['clients']:,} clients; they train but give no feedback"
        )
    return lines


def _listed(config: dict[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.items())


def figures(rows: list[Metrics]) -> list[Figure]:
    rounds = [row["round"] for row in rows]

    def column(key: str) -> Series:
        return [row[key] for row in rows]

    losses = {
        "validation, before training": column("global_loss"),
        "validation, after training": column("refine_loss"),
        "test, averaged model": column("test_loss"),
    }
    caption = "The round's clients before and after their local training. One that diverges makes a spike."
    charts: list[Figure] = [Lines("Losses", caption, "round", "loss", rounds, losses, log_scale=True)]
    caption = "The averaged model on held-out rows, which nothing learns from."
    key, name = ("test_rmse", "RMSE") if "test_rmse" in rows[-1] else ("test_accuracy", "accuracy")
    charts.append(Lines(f"Test {name}", caption, "round", name, rounds, {name: column(key)}))
    caption = "How undecided the policy is. At 0 it has settled on one configuration."
    charts.append(Lines("Entropy", caption, "round", "nats", rounds, {"entropy": column("entropy")}))
    for factor, choices in rows[-1]["probabilities"].items():
        if len(choices) > 1:
            series = {label: [row["probabilities"][factor][label] for row in rows] for label in choices}
            caption = "The chance that a client is assigned each choice."
            charts.append(Shares(f"Probabilities: {factor}", caption, "round", "probability", rounds, series))
    left_out = {"over the norm guard": column("dropped"), "not finite": column("diverged")}
    if any(any(counts) for counts in left_out.values()):
        caption = "These clients still report to the policy."
        charts.append(Lines("Updates left out of the average", caption, "round", "clients", rounds, left_out))
    return charts
