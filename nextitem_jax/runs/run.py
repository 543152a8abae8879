"""A trained model with the data and the settings that produced it."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from etils import epath

from nextitem_jax import storage_format
from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.newer_events import hold_out_newer_events
from nextitem_jax.data.splits import Split, describe_targets, split_interactions
from nextitem_jax.data.store import load_array, load_interactions
from nextitem_jax.errors import UserError
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.evaluation.results import EvaluationResult
from nextitem_jax.filesystem import PathLike, as_path
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.variables import get_checkpoint_shapes
from nextitem_jax.runs.checkpoints import Checkpoints
from nextitem_jax.runs.description import read_description, read_metrics
from nextitem_jax.storage_format import EvaluationProtocol, RunMetrics

NO_SPLIT_SETTINGS = {"method": "none", "validation_from": None, "test_from": None}

_WARM_START_SCHEDULE = {"epochs": 15, "validate_every": 1, "patience": 5}


def list_refit_directories(workdir: PathLike) -> list[epath.Path]:
    """Returns the directories of all refits in a run directory, finished or not."""
    directory = as_path(workdir)
    # `glob` would take brackets in `workdir` for a pattern.
    entries = directory.iterdir() if directory.is_dir() else ()
    return [path for path in entries if path.name.startswith(storage_format.REFIT_DIRECTORY_PREFIX) and path.is_dir()]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The result of `train` or `blend`. `Run.load` opens a saved one.

    Attributes:
        config: the settings, with data-dependent defaults filled.
        data: the dataset after `apply_protocol`, held-out events included.
        variables: the variables of the epoch that validated best.
        metrics: the contents of `metrics.json`; empty if training has not finished.
        warm_start_lengths: `[users]` after a warm start: the number of leading events of each history that the
            earlier run trained on.
        refit: after `train(final_refit=True)`, the same model trained on every event.
    """

    config: Config
    data: Interactions
    variables: Variables
    metrics: RunMetrics
    warm_start_lengths: np.ndarray | None = None
    refit: Run | None = None

    @property
    def serving_run(self) -> Run:
        """The run that makes recommendations: `refit` if there is one, and else this run."""
        return self.refit or self

    @property
    def model(self) -> Model:
        """The model, with the vocabulary sizes of `data`."""
        return self.config.model.sized(self.data.num_items, self.data.num_users)

    @functools.cached_property
    def split(self) -> Split:
        """The split that the run was trained and evaluated on."""
        return split_interactions(self.data, self.config.splitting, self.warm_start_lengths)

    @property
    def exclude_seen(self) -> bool:
        """Whether rankings exclude a user's earlier items. A finished run has stored this choice."""
        if "protocol" in self.metrics:
            return self.metrics["protocol"]["exclude_seen"]
        return self.config.evaluation.excludes_seen(self.split)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256 hash of the data and the variables. Warm starts and blends store it."""
        digest = hashlib.sha256(self.data.fingerprint.encode())
        for leaf in jax.tree.leaves(self.variables):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.hexdigest()

    @classmethod
    def load(cls, workdir: PathLike, *own_classes: type[Model]) -> Self:
        """Opens a saved run, of this or any earlier release.

        Args:
            workdir: the run directory.
            *own_classes: the class of each model that is not built in. No code is ever loaded from a run directory.

        Returns:
            The run, with its events memory-mapped.
        """
        directory = as_path(workdir)
        config = Config.from_dict(read_description(directory).config, *own_classes)
        checkpoints_path = directory / storage_format.CHECKPOINTS_DIRECTORY
        checkpoints = Checkpoints(checkpoints_path) if checkpoints_path.exists() else None
        if checkpoints is None or not checkpoints.exists:
            raise UserError(f"{directory} has no checkpoint yet: train into it again to resume.")
        data = load_interactions(directory / storage_format.EVENTS_DIRECTORY)
        model = config.model.sized(data.num_items, data.num_users)
        variables = checkpoints.restore_selected_variables(
            get_checkpoint_shapes(model), check_param_shapes=not model.has_data_dependent_shapes
        )
        lengths_path = directory / storage_format.WARM_START_LENGTHS_FILE
        run = cls(
            config=config,
            data=data,
            variables=variables,
            metrics=read_metrics(directory) or {},
            warm_start_lengths=load_array(lengths_path) if lengths_path.exists() else None,
        )
        # The check for any refit spares most runs the hash of their variables.
        if list_refit_directories(directory):
            refit_directory = run.get_refit_directory(directory)
            if read_metrics(refit_directory):
                return dataclasses.replace(run, refit=cls.load(refit_directory, *own_classes))
        return run

    def get_refit_directory(self, workdir: PathLike) -> epath.Path:
        """Returns where the refit of this run is saved. The name changes if further training changes the variables."""
        return as_path(workdir) / f"{storage_format.REFIT_DIRECTORY_PREFIX}{self.fingerprint[:8]}"

    def test(
        self,
        data: Interactions | None = None,
        *,
        cutoffs: Sequence[int] | None = None,
        negatives: int = 0,
        devices: Sequence[jax.Device] | None = None,
    ) -> tuple[EvaluationResult, EvaluationProtocol]:
        """Ranks the test targets.

        Args:
            data: a newer dataset. `serving_run` is then tested on the events that it has never seen.
            cutoffs: the k of the metrics; by default the run's own.
            negatives: the number of sampled items that each target is ranked against; 0 ranks the whole catalogue.
            devices: the devices that divide the users; by default all.

        Returns:
            The result, and the protocol that it was measured under.
        """
        run = self if data is None else self.serving_run
        evaluator = run.create_test_evaluator(data, cutoffs=cutoffs, negatives=negatives, devices=devices)
        return evaluator(run.model, run.variables), evaluator.describe_protocol()

    def create_test_evaluator(
        self,
        data: Interactions | None = None,
        *,
        cutoffs: Sequence[int] | None = None,
        negatives: int = 0,
        devices: Sequence[jax.Device] | None = None,
        compared_runs: Sequence[Run] = (),
    ) -> Evaluator:
        """Returns the evaluator of this run's own model for `test`, which describes the first arguments.

        With `data`, `compared_runs` lists this run and others. Each then gets the targets that none of them has seen.
        """
        split = self.split
        if data is not None:
            all_run_data = [run.data for run in compared_runs or [self]]
            held_out = hold_out_newer_events(data, self.config.splitting, self.data, all_run_data)
            metadata = describe_targets(split.settings) | {"split": "newer"}
            split = dataclasses.replace(split, test=held_out, metadata=metadata)
        if len(split.test) == 0:
            raise UserError(
                "This run trained on all its events, so it has no test targets: evaluate the run that it came from, "
                "or pass newer `data`."
            )
        cutoffs = self.config.evaluation.cutoffs if cutoffs is None else cutoffs
        changes = {"cutoffs": cutoffs, "negatives": negatives, "exclude_seen": self.exclude_seen}
        return Evaluator(split, split.test, self.config.change(evaluation=changes).evaluation, devices)

    def refit_config(self) -> Config:
        """Returns the settings that train on every event, for the number of epochs that validation selected."""
        if not self.metrics:
            raise UserError("The run to refit has not finished: train into its directory again to resume it.")
        return self.config.change(
            splitting=NO_SPLIT_SETTINGS,
            training={"epochs": math.ceil(self.metrics["best_epoch"])},
            evaluation={"exclude_seen": self.exclude_seen},
        )

    def update_config(self) -> Config:
        """Returns the settings for a warm start from this run: at most 15 epochs, with validation after each."""
        return self.config.change(training=_WARM_START_SCHEDULE)
