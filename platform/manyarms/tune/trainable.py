"""An experiment as a trainable for the user's own `tune.Tuner`."""

import math
from pathlib import Path
from typing import Any

import ray
from ray import tune

from manyarms.core.job import Tunable
from manyarms.core.metrics import read_rows
from manyarms.core.read_cache import SharedReads
from manyarms.core.source import Source
from manyarms.core.yaml_files import dump_yaml
from manyarms.distributed.actors import install_bundle
from manyarms.tune.plan import Prepare, bundle_for
from manyarms.tune.session import InPlaceTrainable, TrialSession, read_files, trial_bundles, write_files


def make_trainable(source: Source, prepare: Prepare) -> type[tune.Trainable]:
    prepare = SharedReads(prepare)
    prepare(source)
    bundle = bundle_for(source)
    # In the class itself, the files would be copied to Ray's control store, which takes only small things.
    shipped = ray.put(bundle) if ray.is_initialized() else bundle

    def job_for(config: dict[str, Any]) -> Tunable[Any]:
        return prepare(source.overridden(_dotted(config)))

    class ManyarmsTrainable(InPlaceTrainable):
        """An iteration is one metrics row. The last also holds the result. A checkpoint is a run folder."""

        _session: TrialSession | None = None

        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            job = job_for(config)
            workers = job.settings.workers
            bundles = trial_bundles(job.settings.worker_resources(max(1, workers)), workers > 0)
            return tune.PlacementGroupFactory(bundles, strategy="SPREAD")

        def setup(self, config: dict[str, Any]) -> None:
            install_bundle(ray.get(shipped) if isinstance(shipped, ray.ObjectRef) else shipped)
            self.reset_config(config)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            self.cleanup()
            self._job = job_for(new_config)
            self._files = {"experiment.yaml": dump_yaml(self._job.settings.resolved()).encode()}
            return True

        def step(self) -> dict[str, Any]:
            session = self._open()
            if not self._job.finished:
                self._latest |= (
                    session.advance()
                )  # Tune wants its metric in every report, measured anew or not
            return self._latest | (session.finish() | {"done": True} if self._job.finished else {})

        def save_checkpoint(self, checkpoint_dir: str) -> None:
            session = self._open()
            if not self._job.finished:
                session.run.checkpoint()
            write_files(Path(checkpoint_dir), session.files())

        def load_checkpoint(self, checkpoint: Any) -> None:
            self.cleanup()
            self._files = read_files(Path(checkpoint))

        def cleanup(self) -> None:
            if self._session is not None:
                self._session.close()
                self._session = None

        def _open(self) -> TrialSession:
            if self._session is None:
                self._session = TrialSession(self._job, self._files, self.logdir)
                rows = read_rows(self._session.folder.metrics)
                self._latest = dict.fromkeys(self._job.objectives, math.nan) | {
                    k: v for r in rows for k, v in r.items()
                }
            return self._session

    return ManyarmsTrainable


def _dotted(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys, so that `{"policy": {"alpha": 1}}` leaves the rest of `policy` alone."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= (
            _dotted(value, f"{prefix}{key}.")
            if isinstance(value, dict) and value
            else {f"{prefix}{key}": value}
        )
    return flat
