"""The values of a knob as openEuler A-Tune describes them, and the protocol of its optimisers."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from multiprocessing.connection import Connection
from typing import Any

from manyarms_models.knobs import Chain, Config, Knob, KnobTuner, Options, Range, SpaceExhausted

Warn = Callable[[str, str], None]
"""Reports a warning, given the YAML key that it concerns and the message."""

_MAX_LISTED = 64
_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Domain:
    """The values of a knob, as A-Tune describes them."""

    type: str
    dtype: str
    scope: Sequence[Decimal]
    step: Decimal | None
    items: Sequence[Decimal]
    options: Sequence[str]
    ref: str

    def knob(self, warn: Warn) -> Knob:
        """Build the knob. Raise `ValueError` if it has no values."""
        if self.type not in ("discrete", "continuous") or self.dtype not in ("", "int", "float", "string"):
            raise ValueError("type must be discrete or continuous, and dtype int, float or string.")
        dtype = self.dtype
        if not dtype:
            whole = all(number % 1 == 0 for number in (*self.scope, self.step or 0))
            dtype = "string" if self.options else "int" if whole else "float"
            warn("type", f"there is no dtype, so it is taken to be {dtype}.")
        if dtype == "string":
            return self._texts(warn)
        if not self.scope and not self.items and self.options:
            warn("options", f"a knob of dtype {dtype} needs a scope; its options are used instead.")
            return self._texts(warn)
        if any(abs(bound) > _INT32 for bound in self.scope):
            warn("scope", "a bound is beyond 32 bits. It is exact here, and A-Tune rounds it.")
        number = int if dtype == "int" else float
        if self.type == "continuous":
            if len(self.scope) != 2:
                raise ValueError("a continuous knob's scope must hold two numbers.")
            return _noted(Range(*map(number, self.scope)), warn)
        return self._stepped(number, warn)

    def _stepped(self, number: Callable[[Decimal], float], warn: Warn) -> Knob:
        step = self.step or Decimal(0)
        if step < (1 if number is int else Decimal("1e-300")):
            step = Decimal(1 if number is int else "0.1")
            warn("step", f"there is no usable step, so it is {step}.")
        if len(self.scope) != 2 and self.scope:
            warn(
                "scope",
                "scope is read as (low, high) pairs, as A-Tune does. For a list of values, use items.",
            )
        parts = []
        for low, high in zip(self.scope[::2], self.scope[1::2], strict=False):
            steps, rest = divmod(high - low, step)
            if rest:
                warn(
                    "scope",
                    f"{high:f} is off the grid of steps, so the last value is {low + steps * step:f}.",
                )
            elif number is float and steps:
                steps -= 1  # A-Tune leaves out a float range's top
            parts.append(_noted(Range(number(low), number(low + steps * step), number(step)), warn))
        extra = [
            value for value in map(number, self.items) if all(part.code(value) is None for part in parts)
        ]
        parts += [Range(value, value) for value in dict.fromkeys(extra)]
        if not parts:
            raise ValueError("the knob has no values; give a scope.")
        if len(parts) > 1 and sum(part.size for part in parts) <= _MAX_LISTED:
            return Options(sorted({part.value(code) for part in parts for code in range(int(part.size))}))
        return parts[0] if len(parts) == 1 else Chain(parts)

    def _texts(self, warn: Warn) -> Knob:
        options = list(dict.fromkeys(self.options)) or self._scaled_references()
        knob = Options(options)
        if len(options) == 1:
            warn("options", "there is one option, so nothing to choose.")
        elif knob.ordered:
            warn("options", "these texts are numbers, so they are searched in order of size.")
        if any(not option.strip() for option in options):
            warn("options", "an option is empty.")
        if any(len(option.split()) > 1 for option in options):
            warn("options", "an option has spaces, so it is passed as one word.")
        return knob

    def _scaled_references(self) -> list[str]:
        """Generate options for a knob that lists none, by scaling the integers in `ref`.

        The scale factors run through `scope` in increments of `step`.
        """
        numbers = list(map(int, re.findall(r"\d+", self.ref)))
        if len(self.scope) != 2 or not self.step or self.step < 0 or not numbers:
            raise ValueError("the knob has no options, nor a scope, step and ref to generate them from.")
        count = int((self.scope[1] - self.scope[0]) / self.step) + 1
        if count > 10_000:
            raise ValueError("its scope and step give over 10,000 options.")
        factors = (self.scope[0] + n * self.step for n in range(count))
        return list(
            dict.fromkeys(" ".join(str(int(number * factor)) for number in numbers) for factor in factors)
        )


def _noted(knob: Range, warn: Warn) -> Range:
    if knob.log:
        warn("scope", "the range spans 1,000 times or more, so it is searched on a log scale.")
    if knob.step and knob.size > 1_000_000:
        warn("scope", f"the range has {knob.size:,} values.")
    return knob


def atune_optimizer(
    knobs: Sequence[Mapping[str, Any]], connection: Connection, max_eval: int, **options: Any
) -> Config | None:
    """Speak A-Tune's optimiser protocol on one end of a pipe.

    Each `{"param": ...}` gets comma-separated scores back, whose sum is minimised; any other reply is a
    failed trial. The last message is `{"finished": True, "param": ...}`, or an exception.

    Args:
        knobs: As A-Tune passes them: dicts of name, type, dtype, range, step, items, options and ref.
        connection: The optimiser's end of the pipe.
        max_eval: The maximum number of trials.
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
    kinds = given.get("type") or "discrete", given.get("dtype") or ""
    domain = Domain(*kinds, scope, step, items, options, str(given.get("ref") or ""))
    return domain.knob(lambda _key, _message: None)


def _decimal(number: float | str) -> Decimal:
    """Recover the intended decimal from a float32, in which 0.1 arrives as 0.10000000149."""
    exact = Decimal(str(number))
    return exact if exact == exact.to_integral_value() else Decimal(f"{float(number):.7g}")


def _score(reply: object) -> float | None:
    try:
        return sum(map(float, str(reply).split(",")))
    except ValueError:
        return None
