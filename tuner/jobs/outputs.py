"""The outputs of a finished job: a study's report, or a model and its metrics."""

import json
import logging
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, cast

from trainables.data.tasks import DataPaths
from trainables.errors import UserError
from tuner import filesystem
from tuner.jobs.job import lock_output_directory
from tuner.reporting import formatting
from tuner.storage import config_file
from tuner.storage.model_directory import (
    CONFIG_FILE,
    CURVES_FILE,
    METADATA_FILE,
    METRICS_FILE,
    SEEDS_DIRECTORY,
    TRAINING_DATABASE,
    WEIGHTS_FILE,
    ModelMetadata,
)
from tuner.storage.run_store import Run, RunStore
from tuner.storage.study_spec import (
    FIGURES_DIRECTORY,
    OPTUNA_DATABASE,
    REPORT_FILE,
    SPEC_FILE,
    STUDY_DATABASE,
)

if TYPE_CHECKING:
    import pandas as pd

    from tuner.study import Study

MODEL_RESULTS = (WEIGHTS_FILE, METRICS_FILE, CURVES_FILE, FIGURES_DIRECTORY)
ACCURACIES = ("val_accuracy", "val_balanced_accuracy", "test_accuracy", "test_balanced_accuracy")

logger = logging.getLogger(__name__)


def write_fetched_outputs(directory: Path) -> None:
    """Write the outputs of a study or model that was fetched with no command attached."""
    if (directory / SPEC_FILE).exists():
        write_report(directory)
    write_model_outputs(directory)


class LiveReport:
    """The report.html of the running study in `directory`. A model directory has none."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.png_images: dict[str, bytes] | None = None

    def refresh(self, with_figures: bool, is_running: bool = True) -> None:
        """Rewrite the page from the latest tables. The figures take seconds, and may be reused."""
        if not (self.directory / SPEC_FILE).exists() or (
            self.png_images is None and not with_figures
        ):
            return
        try:
            self._write_page(with_figures, is_running)
        except Exception:  # a report must not end the training, and the last one raises its errors
            logger.debug("The report could not be refreshed.", exc_info=True)

    def _write_page(self, with_figures: bool, is_running: bool) -> None:
        from tuner.reporting.html_report import render_report
        from tuner.reporting.plots.style import render_figure
        from tuner.study import Study

        study = Study(self.directory)
        if with_figures:
            figures = study.plots()
            self.png_images = {name: render_figure(figures[name], "png") for name in figures}
        page = render_report(study, self.png_images or {}, is_running)
        filesystem.write_output(self.directory / REPORT_FILE, page)


def write_report(directory: Path) -> Study:
    """Write the figures, report.html and optuna.db of the study in `directory`, and return it."""
    from tuner.jobs.optuna_export import export_optuna_database
    from tuner.reporting.html_report import render_report
    from tuner.reporting.plots.style import save_figure
    from tuner.study import PLOT_REQUIREMENTS, Study

    study, png_images = Study(directory), {}
    with RunStore(directory / STUDY_DATABASE) as store:
        optuna_database = export_optuna_database(study.ranking, store.load_evaluations())
    with filesystem.explain_full_disk(directory):
        (directory / FIGURES_DIRECTORY).mkdir(exist_ok=True)
        for name in PLOT_REQUIREMENTS:
            if figure := study.create_figure(name):
                png_images[name] = save_figure(figure, directory / FIGURES_DIRECTORY / name)
            else:  # an older figure would be misleading
                for suffix in ("png", "pdf"):
                    filesystem.remove_output(directory / FIGURES_DIRECTORY / f"{name}.{suffix}")
        filesystem.write_output(directory / REPORT_FILE, render_report(study, png_images))
        filesystem.write_output(directory / OPTUNA_DATABASE, optuna_database)
    return study


def get_seed_paths(directory: Path, run: Run) -> tuple[Path, Path]:
    """Return the paths of the weights and the visualization data of `run` in a model directory."""
    stem = directory / SEEDS_DIRECTORY / str(run.config.seed)
    return stem.with_suffix(".safetensors"), stem.with_suffix(".exhibits.safetensors")


def write_model_outputs(directory: Path, data_paths: DataPaths | None = None) -> None:
    """Select the best seed in `directory`, if it is a model directory, and write its outputs."""
    if not (directory / METADATA_FILE).exists():
        return
    from tuner.analysis.tables import build_curves_table

    with lock_output_directory(directory), RunStore(directory / TRAINING_DATABASE) as store:
        runs = store.load_runs()
        curves = build_curves_table(runs, store.load_evaluations())
        filesystem.write_output(directory / CURVES_FILE, curves.to_parquet(index=False))
        if any(run.state == "complete" for run in runs):
            paths = data_paths or config_file.read_config(directory / CONFIG_FILE)[1]
            _write_best_seed(directory, runs, curves, paths)
    if failed := [run for run in runs if run.error]:
        raise UserError(f"seed {failed[0].config.seed} {failed[0].state}: {failed[0].error}")


def select_best_seed(complete: list[Run], curves: pd.DataFrame, class_count: int) -> Run:
    """Return the run with the best score, after a label-free penalty for merged classes.

    `train` has no calibration run, so the reference is the seed that predicts the most classes.
    """
    from trainables.training.label_free import compute_class_count_penalty

    scores = {run.trial: cast(float, run.objective) for run in complete}
    if complete[0].val_accuracy is None:
        diversities = curves.groupby("trial")["diversity"].last()[list(scores)]
        for trial in scores:
            scores[trial] *= compute_class_count_penalty(
                diversities[trial], diversities.max(), class_count
            )
    return max(complete, key=lambda run: scores[run.trial])


def _write_best_seed(
    directory: Path, runs: list[Run], curves: pd.DataFrame, paths: DataPaths
) -> None:
    from tuner.reporting.plots.model_plots import save_model_plots

    complete = [run for run in runs if run.state == "complete"]
    class_names = ModelMetadata.load(directory).classes
    best = select_best_seed(complete, curves, len(class_names))
    weights_path, visualization_path = get_seed_paths(directory, best)
    filesystem.write_output(directory / WEIGHTS_FILE, weights_path.read_bytes())
    metrics = _compute_metrics(runs, complete, best)
    filesystem.write_output(directory / METRICS_FILE, json.dumps(metrics, indent=2))
    print(f"\n{_describe_accuracy(complete)}", flush=True)
    if visualization_path.exists():
        save_model_plots(visualization_path, class_names, directory / FIGURES_DIRECTORY)
    if len(complete) > 1:
        basis = "by the label-free score" if best.val_accuracy is None else "on the validation set"
        print(f"{WEIGHTS_FILE} is seed {best.config.seed}, the best {basis}.")
    print(f"In {directory}: {', '.join((*MODEL_RESULTS, CONFIG_FILE, METADATA_FILE))}")
    data_option = ("--data", paths.data) if paths.target and paths.data else ()
    arguments = (directory, paths.target or "IMAGES", *data_option, "--out", "labels.csv")
    print("Label images:", formatting.format_command("predict", *arguments))


def _compute_metrics(runs: list[Run], complete: list[Run], best: Run) -> dict[str, object]:
    """Return the content of metrics.json. A metric for which there are no labels is None."""
    from tuner.analysis.intervals import estimate_accuracy

    metrics: dict[str, object] = {}
    for name in ACCURACIES:
        values = [getattr(run, name) for run in complete]
        metrics[name] = None if None in values else fmean(values)
    columns = ("state", "objective", *ACCURACIES, "seconds", "device", "dtype", "threads")
    return metrics | {
        "test_interval": estimate_accuracy(complete)[1:] if best.test_correct_mask else None,
        "model_seed": best.config.seed,
        "seeds": [
            {"seed": run.config.seed} | {name: getattr(run, name) for name in columns}
            for run in runs
        ],
    }


def _describe_accuracy(complete: list[Run]) -> str:
    from tuner.analysis import intervals

    if not intervals.stack_correct_masks(complete).size:
        return "The target has no labels, so the model's accuracy on it is unknown."
    samples = f"images and {len(complete)} seeds" if len(complete) > 1 else "images, one seed"
    accuracy = (
        f"{formatting.format_interval(*intervals.estimate_accuracy(complete))} "
        f"({intervals.CONFIDENCE_LEVEL:.0%} confidence interval over {samples})"
    )
    if complete[0].test_correct_mask:
        return f"Test accuracy {accuracy}"
    return f"Validation accuracy {accuracy}. It is optimistic if these labels chose the config."
