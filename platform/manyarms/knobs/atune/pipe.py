"""Standing in for one of A-Tune's optimisers."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from multiprocessing.connection import Connection
from typing import Any

from manyarms.knobs.atune.domains import Domain
from manyarms_models.knobs import Config, Knob, KnobTuner, SpaceExhausted


def atune_optimizer(
    knobs: Sequence[Mapping[str, Any]], connection: Connection, max_eval: int, **options: Any
) -> Config | None:
    """Speak A-Tune's optimiser protocol on one end of a pipe.

    Each `{"param": ...}` gets comma-separated scores back, whose sum is minimised; any other reply is a
    failed trial. The last message is `{"finished": True, "param": ...}`, or an exception.

    Args:
        knobs: As A-Tune passes them: dicts of name, type, dtype, range, step, items, options and ref.
        connection: The optimiser's end of the pipe.
        max_eval: The most trials.
        **options: For `KnobTuner`, such as `engine` and `seed`.

    Returns:
        The best configuration, or `None` if an exception was sent.
    """
    try:
        tuner = KnobTuner({knob["name"]: _knob(knob) for knob in knobs}, **options)
        for _ in range(max_eval):
            try:
                config = tuner.ask()
            except SpaceExhausted:
                break
            connection.send({"param": config})
            tuner.tell(config, _score(connection.recv()))
        if tuner.best_config is None:
            raise RuntimeError("No trial succeeded.")
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        connection.send(error)
        return None
    connection.send({"finished": True, "param": tuner.best_config})
    return tuner.best_config


def _knob(given: Mapping[str, Any]) -> Knob:
    scope, items = (list(map(_decimal, given.get(key) or ())) for key in ("range", "items"))
    step = _decimal(given["step"]) if given.get("step") else None
    options = list(map(str, given.get("options") or ()))
    domain = Domain(
        given.get("type") or "discrete",
        given.get("dtype") or "",
        scope,
        step,
        items,
        options,
        str(given.get("ref") or ""),
    )
    return domain.knob(lambda _key, _message: None)


def _decimal(number: float | str) -> Decimal:
    """Numbers arrive as float32, so 0.1 is 0.10000000149."""
    exact = Decimal(str(number))
    return exact if exact == exact.to_integral_value() else Decimal(f"{float(number):.7g}")


def _score(reply: object) -> float | None:
    try:
        return sum(map(float, str(reply).split(",")))
    except ValueError:
        return None
