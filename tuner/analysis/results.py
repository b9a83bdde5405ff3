"""Loading the result tables of a study directory."""

import os
from functools import cached_property
from pathlib import Path

import pandas as pd

from trainables.errors import match_choice
from trainables.settings import Value
from tuner import filesystem
from tuner.analysis.ranking import TrialRanking
from tuner.storage.run_store import RunStore
from tuner.storage.study_spec import STUDY_DATABASE, TABLES, StudySpec

MIN_CORRELATION_TRIALS = 5


class StudyResults:
    """The results in `study_directory`. Each table is a DataFrame of the Parquet file of its name.

    Tables that are missing or out of date are rebuilt in memory from the study's database.
    """

    trials: pd.DataFrame
    curves: pd.DataFrame
    verdict: pd.DataFrame
    sensitivity: pd.DataFrame
    importance: pd.DataFrame
    interactions: pd.DataFrame
    ablation: pd.DataFrame

    def __init__(self, study_directory: str | os.PathLike[str]) -> None:
        self.directory = Path(study_directory).expanduser()
        self.spec = StudySpec.load(self.directory)
        with RunStore(self.directory / STUDY_DATABASE) as store:
            self.ranking = TrialRanking(self.spec, store.load_runs())
            self.points = store.load_points()
            try:
                tables = {
                    name: pd.read_parquet(self.directory / f"{name}.parquet") for name in TABLES
                }
            except OSError, ValueError:  # not written yet or by this release, deleted or damaged
                tables = {}
            if not tables or self._is_stale(tables["trials"]):
                from tuner.analysis import table_export

                tables = table_export.build_tables(self.ranking, store, with_sensitivity=True)
        vars(self).update(tables)

    def _is_stale(self, trials: pd.DataFrame) -> bool:
        """Return whether `trials` lags behind the database of a stopped study, as after SIGKILL."""
        database_progress = [(run.state, run.steps) for run in self.ranking.runs]
        table_progress = list(zip(trials["state"], trials["steps"], strict=True))
        # The tables of a running study are only seconds old.
        return database_progress != table_progress and not filesystem.is_locked(self.directory)

    def __repr__(self) -> str:
        config, trial_count = self.spec.reference_config, len(self.ranking.search_runs)
        return f"<{config.method} on {config.task}, {trial_count} trials, in {self.directory}>"

    @cached_property
    def best(self) -> dict[str, Value]:
        """The winner's method, task, step count, seed and hyperparameters, as in best.yaml."""
        return self.ranking.get_exported_candidates(1, self.directory)[0].config.to_flat_dict()

    def get_best_settings(self) -> dict[str, Value]:
        """Return the settings of the searched method's best config, which curves pass through."""
        return self.ranking.get_top_candidates(1, self.directory)[0].config.settings

    def get_search_trials(self) -> pd.DataFrame:
        """Return the rows of `trials` of the search, since its runs were last lengthened."""
        is_current = self.trials["trial"] >= self.ranking.reference_trial
        return self.trials[is_current & (self.trials["phase"] == "search")]

    def curve(self, parameter: str, kind: str = "", metric: str = "") -> pd.DataFrame:
        """Return the rows of `sensitivity` that form one curve. There may be none.

        Args:
            parameter: The hyperparameter's name.
            kind: "estimated" or "measured". The default is "measured" if it has been swept.
            metric: The study's objective by default, or a companion metric such as "mask_rate".
        """
        parameter = self.spec.settings_class.resolve_name(parameter)
        rows = self.sensitivity[self.sensitivity["parameter"] == parameter]
        default_kind = "measured" if (rows["kind"] == "measured").any() else "estimated"
        kind = match_choice(kind or default_kind, ("estimated", "measured"), "a kind of curve")
        metrics = (self.spec.metric, *self.spec.settings_class.companion_metrics.get(parameter, ()))
        metric = match_choice(metric or metrics[0], metrics, f"a metric of {parameter}")
        return rows[(rows["kind"] == kind) & (rows["metric"] == metric)]

    def foresight(self) -> pd.DataFrame:
        """Return the Spearman correlation between the scores at each earlier step and at the end.

        The columns are `step`, `correlation` and `n`, the number of completed search trials. The
        table is empty with fewer than five such trials.
        """
        complete = self.get_search_trials().query("state == 'complete'")["trial"]
        curves = self.curves[self.curves["trial"].isin(complete)]
        scores = curves.pivot(index="trial", columns="step", values="objective")
        if len(scores) < MIN_CORRELATION_TRIALS:
            return pd.DataFrame(columns=["step", "correlation", "n"])
        correlations = scores.corr("spearman").iloc[:-1, -1]
        return correlations.rename("correlation").reset_index().assign(n=len(scores))
