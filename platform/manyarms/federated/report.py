"""The summary and the figures of a federated run."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate

from manyarms.core.job import Metrics, Result
from manyarms.reports.figures import Figure, Lines, Series, Shares
from manyarms.reports.reporter import Reporter

_MEASURED = {
    "test": "Test",
    "finetuned_test": "Fine-tuned",
    "unseen": "Unseen clients",
    "finetuned_unseen": "Unseen, fine-tuned",
}
_CONFIGS_SHOWN = 3
_DIVERGED = 100  # times the initial model's loss
_ADVICE = "Lower lr or server.lr, and keep the norm guard on."


def answer(result: Result) -> str:
    """State the headline result: the final model's accuracy, RMSE or loss on the test rows."""
    if _is_untrained(result):
        return "The model is untrained, because no client's update could be used. Check lr and availability."
    initial = result.get("initial_loss") or 0
    if not _is_finite(result["test_loss"]) or 0 < _DIVERGED * initial < result["test_loss"]:
        return f"The model diverged. {_ADVICE}"
    if (accuracy := result["test_accuracy"]) is not None:
        figure = f"accuracy of {accuracy:.1%}"
    elif "test_rmse" in result:
        figure = f"RMSE of {result['test_rmse']:.4g}"
    else:
        figure = f"loss of {result['test_loss']:.4g}"
    privacy = f", with privacy at ε = {result['privacy']['epsilon']:.3g}" if "privacy" in result else ""
    return f"After {result['rounds']:,} rounds, the federated model has a test {figure}{privacy}."


def summary(result: Result) -> dict[str, str]:
    """Return the labelled lines that a run ends with."""
    stopped = ", stopped early: the validation loss had stopped falling" if result["stopped_early"] else ""
    lines = {"Data": result["data"], "Rounds": f"{result['rounds']:,}{stopped}"}
    lines |= {label: _quality(result, name) for name, label in _MEASURED.items() if f"{name}_loss" in result}
    if diverged := result.get("finetuned_diverged"):
        lines["Fine-tuned"] += f"; {diverged:,} client(s) diverged and kept the global model"
    if "client_mean_rmse" in result:
        lines["Each client's own mean"] = f"RMSE {result['client_mean_rmse']:.4g}, with no model"
    if (best := result["best_model"]) and best["round"] != result["rounds"] and "privacy" not in result:
        lines["Lowest validation loss"] = f"in round {best['round']:,}, kept as best_model.safetensors"
    if "no_accuracy_reason" in result and "test_rmse" not in result:
        lines["No accuracy"] = result["no_accuracy_reason"]
    return lines | _spread(result) | _privacy(result) | _auto(result) | _policy(result) | _clients(result)


def winner_summary(result: Result) -> dict[str, str]:
    """Describe a grid's best trial."""
    return {"Its test figure": _quality(result, "test")}


def _is_finite(value: float | None) -> bool:
    return value is not None and value < float("inf")


def _is_untrained(result: Result) -> bool:
    unused = result["dropped_updates"] + result["diverged_updates"] + result.get("range_test_updates", 0)
    return unused == result["updates"]


def _quality(metrics: Metrics, name: str) -> str:
    if not _is_finite(loss := metrics[f"{name}_loss"]):
        return f"not finite: the model diverged. {_ADVICE}"
    own = f", metric {value:.4g}" if (value := metrics.get(f"{name}_metric")) is not None else ""
    if (accuracy := metrics.get(f"{name}_accuracy")) is not None:
        perplexity = f", perplexity {value:.4g}" if (value := metrics.get(f"{name}_perplexity")) else ""
        return f"accuracy {accuracy:.3f} (loss {loss:.4g}{perplexity}){own}"
    return (f"RMSE {metrics[f'{name}_rmse']:.4g}" if f"{name}_rmse" in metrics else f"loss {loss:.4g}") + own


def _spread(result: Result) -> dict[str, str]:
    spread = result.get("client_spread")
    if not spread or not all(map(_is_finite, spread["deciles"])):
        return {}
    low, *_, high = spread["deciles"]
    return {
        "Over clients": f"test {spread['measure']} from {low:.3g} to {high:.3g}, median "
        f"{spread['deciles'][5]:.3g}; the worst tenth averages {spread['worst_tenth']:.3g}"
    }


def _privacy(result: Result) -> dict[str, str]:
    if not (privacy := result.get("privacy")):
        return {}
    return {
        "Privacy": f"ε = {privacy['epsilon']:.3g} at δ = {privacy['delta']:g} for each client, with a noise "
        f"multiplier of {privacy['noise_multiplier']:.3g}. It covers {', '.join(privacy['covered'])}",
        "Not covered": "the losses, accuracies and counts here, which the simulation measures exactly",
        "Taken as public": "; ".join(privacy["public"]),
    }


def _auto(result: Result) -> dict[str, str]:
    if result.get("tuner") != "auto":
        return {}
    restarts = f", and {result['restarts']:,} restart(s) of a dead model" if result["restarts"] else ""
    return {
        "Learning rate": f"{result.get('optimizer', 'sgd')}, tuned from {result['initial_lr']:.3g} "
        f"to {result['lr']:.3g}; the range test took "
        f"{result['range_test_updates']:,} of the client updates",
        "Roll-backs": f"{result['roll_backs']:,}{restarts}",
    }


def _policy(result: Result) -> dict[str, str]:
    if not result["best_config"]:
        plain = {"Policy": "none: with no space, this is plain federated averaging"}
        return {} if result.get("tuner") == "auto" else plain
    certainty = f"{result['mle']:.0%} (entropy {result['entropy']:.3f} nats)"
    if "client_configs" in result:
        counts = Counter(map(_format_config, result["client_configs"].values()))
        common = "; ".join(f"{count:,} × {config}" for config, count in counts.most_common(_CONFIGS_SHOWN))
        more = (
            f"; {len(counts) - _CONFIGS_SHOWN:,} more in result.json" if len(counts) > _CONFIGS_SHOWN else ""
        )
        return {"Clients' likeliest": common + more, "Their probability": certainty}
    lines = {"Likeliest config": _format_config(result["best_config"]), "Its probability": certainty}
    if result["usual_config"] != result["best_config"]:
        lines["Likeliest on average"] = _format_config(result["usual_config"])
    return lines


def _clients(result: Result) -> dict[str, str]:
    lines = {
        "Client updates": f"{result['updates']:,}, of which {result['dropped_updates']:,} dropped by the "
        f"norm guard and {result['diverged_updates']:,} not finite"
        + (". None was averaged, so the model is untrained." if _is_untrained(result) else "")
    }
    if result["drop_outs"] or result["stragglers"]:
        lines["No answer"] = (
            f"{result['drop_outs']:,} dropped out, {result['stragglers']:,} missed the deadline"
        )
    if small := result["clients_without_validation"]:
        lines["Too small to validate"] = (
            f"{small:,} of {result['clients']:,} clients; they train but give no feedback"
        )
    return lines


def _format_config(config: dict[str, object]) -> str:
    return ", ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in config.items())


def figures(rows: list[Metrics]) -> list[Figure]:
    """Return the report's charts."""
    rounds = [row["round"] for row in rows]

    def columns(labels: dict[str, str]) -> dict[str, Series]:
        return {label: [row.get(key) for row in rows] for key, label in labels.items()}

    losses = columns({"global_loss": "before training", "refine_loss": "after training"})
    if "lr" in rows[0]:
        losses |= columns({"averaged_loss": "the averaged model"})
    caption = "The round's clients before and after their local training. One that diverges makes a spike."
    charts: list[Figure] = [
        Lines("Validation losses", caption, "round", "loss", rounds, losses, log_scale=_positive(losses))
    ]
    charts += _rate_charts(rows)
    charts += _evaluations([row for row in rows if "test_loss" in row])
    if spread := rows[-1].get("client_spread"):
        caption = "The last model on each client's own test rows, from the lowest figure to the highest."
        percentiles, measure = range(0, 101, 10), spread["measure"]
        deciles = {measure: spread["deciles"]}
        charts.append(
            Lines("The spread over clients", caption, "percentile of clients", measure, percentiles, deciles)
        )
    choices = {factor: labels for factor, labels in rows[-1]["probabilities"].items() if len(labels) > 1}
    if choices:
        caption = "How undecided the policy is. At 0 it has settled on one configuration."
        charts.append(Lines("Entropy", caption, "round", "nats", rounds, columns({"entropy": "entropy"})))
    for factor, labels in choices.items():
        series = {label: [row["probabilities"][factor][label] for row in rows] for label in labels}
        caption = "The chance that a client is assigned each choice."
        title = f"Probabilities: {factor}"
        charts.append(Shares(title, caption, "round", "probability", rounds, series, factor))
    causes = {"dropped": "over the norm guard", "diverged": "not finite"}
    left_out = columns(causes | {"drop_outs": "dropped out", "stragglers": "missed the deadline"})
    if left_out := {label: counts for label, counts in left_out.items() if any(counts)}:
        caption = "How many sampled clients' updates were not used in each round, by cause."
        charts.append(Lines("Clients left out of the average", caption, "round", "clients", rounds, left_out))
    return charts


def _rate_charts(rows: list[Metrics]) -> list[Figure]:
    rounds = [row["round"] for row in rows]
    if "lr_factor" in rows[0]:
        factors = {"factor": [row["lr_factor"] for row in rows]}
        caption = "It multiplies every client's rate."
        return [Lines("Learning-rate schedule", caption, "round", "factor", rounds, factors)]
    if "lr" not in rows[0]:
        return []
    rates = {"learning rate": [row["lr"] for row in rows]}
    caption = "The clients' rate. A range test sets the first, and each round's vote the next."
    tallies = {
        label: list(accumulate(map(counts, rows)))
        for label, counts in {
            "votes to raise the rate": lambda row: int(row["vote"] > 0),
            "votes to lower it": lambda row: int(row["vote"] < 0),
            "roll-backs": lambda row: row["roll_backs"] + row["restarts"],
        }.items()
    }
    explanation = (
        "Running totals. The vote is to raise the rate while the live model is about as good as its running "
        "average, or better. A live model that diverges or dies is rolled back."
    )
    return [
        Lines("Learning rate", caption, "round", "rate", rounds, rates, log_scale=True),
        Lines("Votes and roll-backs", explanation, "round", "rounds so far", rounds, tallies),
    ]


def _positive(series: Mapping[str, Series]) -> bool:
    """Tell whether the series can be drawn on a log scale. A user's loss may be negative."""
    return all(value is None or not value < 0 for values in series.values() for value in values)


def _evaluations(rows: list[Metrics]) -> list[Figure]:
    charts: list[Figure] = []
    names = {"validation": "validation"} | {name: label.lower() for name, label in _MEASURED.items()}
    for measure in ("loss", "accuracy", "perplexity", "rmse", "metric"):
        title = measure.replace("rmse", "RMSE")
        keys = {
            f"{name}_{measure}": label
            for name, label in names.items()
            if rows and f"{name}_{measure}" in rows[0]
        }
        if keys:
            series = {label: [row.get(key) for row in rows] for key, label in keys.items()}
            caption = "Measured on the clients' held-out rows. Nothing is learnt from the test rows."
            x = [row["round"] for row in rows]
            log_scale = measure in ("loss", "perplexity") and _positive(series)
            charts.append(
                Lines(f"The global model's {title}", caption, "round", title, x, series, log_scale=log_scale)
            )
    return charts


REPORTER = Reporter(answer=answer, summary=summary, figures=figures, winner_summary=winner_summary)
