"""The knob tuner as a Ray Tune searcher."""

import math
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.search import Searcher, sample
from ray.tune.search.variant_generator import assign_value, parse_spec_vars

from manyarms_models.knobs import Config, Knob, KnobTuner, Options, Range, SpaceExhausted


class KnobSearcher(Searcher):
    """A Ray Tune search algorithm that lets a `KnobTuner` choose each trial's hyperparameters.

    Pass it as `tune.TuneConfig(search_alg=...)`. It searches the choices and ranges in the Tuner's
    `param_space`, and never suggests the same configuration twice.

    Args:
        metric: The key of the trials' results to optimise; by default the `TuneConfig`'s.
        mode: `min` or `max`; by default the `TuneConfig`'s.
        **options: Arguments of `KnobTuner`, such as `seed` and `constraints`. Write a nested key as `a.b`.

    Raises:
        ValueError: Once Tune starts, if the `param_space` has a grid or an unbounded range.

    Examples:
        >>> from ray import tune
        >>> searcher = KnobSearcher("loss", "min", constraints=["threads > 4"])
        >>> searcher.set_search_properties(None, None, {"threads": tune.choice([2, 4, 8])})
        True
        >>> searcher.suggest("first")
        {'threads': 8}
    """

    def __init__(self, metric: str | None = None, mode: str | None = None, **options: Any) -> None:
        super().__init__(metric=metric, mode=mode)
        self._options = options
        self._tuner: KnobTuner | None = None
        self._paths: dict[str, list[Any]] = {}
        self._template: dict[str, Any] = {}
        self._running: dict[str, Config] = {}

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **_: Any
    ) -> bool:
        self._metric = metric or self.metric
        self._mode = mode or self.mode
        _, domains, grids = parse_spec_vars(config)
        if grids or self.metric is None or self.mode not in ("min", "max"):
            raise ValueError("KnobSearcher needs a metric and a mode, and choice in place of grid_search.")
        if self._tuner is None:  # a restored searcher already has its tuner
            self._paths = {".".join(map(str, path)): list(path) for path, _ in domains}
            knobs = {
                name: _knob(name, domain) for name, (_, domain) in zip(self._paths, domains, strict=True)
            }
            self._tuner = KnobTuner(
                knobs, goal="minimize" if self.mode == "min" else "maximize", **self._options
            )
        self._template = config
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        if self._tuner is None:
            raise ValueError("KnobSearcher has no knobs. Give the Tuner a param_space with ranges in it.")
        try:
            chosen = self._running[trial_id] = self._tuner.ask()
        except SpaceExhausted:
            return Searcher.FINISHED
        config = _copied(self._template)
        for name, path in self._paths.items():
            assign_value(config, tuple(path), chosen.get(name))
        return config

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if self._tuner is not None and trial_id in self._running:
            value = None if error else (result or {}).get(self.metric)
            self._tuner.tell(self._running.pop(trial_id), None if value is None else float(value))

    def get_state(self) -> dict[str, Any]:
        return vars(self).copy()

    def set_state(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def save(self, checkpoint_path: str) -> None:
        """Save the searcher as a pickle, as Tune does its own state, since options may be any objects."""
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.get_state()))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(cloudpickle.loads(Path(checkpoint_path).read_bytes()))


def _knob(name: str, domain: sample.Domain) -> Knob:
    sampler = domain.get_sampler()
    step = None
    if isinstance(sampler, sample.Quantized):
        step = sampler.q
        sampler = sampler.get_sampler()
    log = isinstance(sampler, sample.LogUniform)
    if isinstance(domain, sample.Categorical):
        return Options(domain.categories)
    if isinstance(domain, sample.Integer):  # only the quantised kinds include their upper bound
        low = -(-domain.lower // step) * step if step else domain.lower
        return Range(low, domain.upper - (step is None), step, log=log)
    if isinstance(domain, sample.Float) and math.isfinite(domain.upper - domain.lower):
        return Range(float(domain.lower), float(domain.upper), step, log=log)
    raise ValueError(f"{name}: KnobSearcher takes choices and bounded ranges only.")


def _copied(value: Any) -> Any:
    """Copy nested dicts and lists, but not the user's objects in them."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
