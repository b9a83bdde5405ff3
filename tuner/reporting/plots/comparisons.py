"""Forest plots, which show an estimate and its confidence interval in each row."""

import pandas as pd
from matplotlib.axes import Axes

from tuner.analysis.results import StudyResults
from tuner.reporting.formatting import get_metric_name
from tuner.reporting.plots import style
from tuner.reporting.plots.style import BLUE, GRAY, Figure


def _draw_intervals(axes: Axes, labels: pd.Series, estimates: pd.DataFrame) -> None:
    """Draw a row for each label. The columns of `estimates` are the mean and its two bounds."""
    mean, low, high = (100 * estimates[column].to_numpy(float) for column in estimates)
    positions = range(len(labels))
    axes.hlines(positions, low, high, BLUE)
    axes.plot(mean, positions, "o", color=BLUE, markersize=5, clip_on=False)
    axes.set_yticks(positions, list(labels))
    axes.set(ylim=(len(labels) - 0.5, -0.5), axisbelow=True)
    axes.grid(axis="x", color="#e8e8e8")


def plot_verdict(study: StudyResults) -> Figure | None:
    """Plot the scores in the verdict table of `study`. Return None if it has none."""
    if (table := study.verdict.dropna(subset="mean")).empty:
        return None
    figure, (axes,) = style.create_panels(1, 4.2, 0.35 + 0.25 * len(table))
    _draw_intervals(axes, table["config"], table[["mean", "low", "high"]])
    suffix = ", with 95% confidence interval" if table["low"].notna().any() else ""
    axes.set_xlabel(style.format_score_label(table["metric"].iloc[0]) + suffix)
    return figure


def plot_importance(study: StudyResults) -> Figure | None:
    """Plot the hyperparameter importances of `study`. Return None if it has none."""
    if (table := study.importance).empty:
        return None
    figure, (axes,) = style.create_panels(1, 4.2, 0.35 + 0.2 * len(table))
    _draw_intervals(axes, table["parameter"], table[["importance", "low", "high"]])
    axes.set(xlim=(0, None), xlabel="Importance (percentage points), with 90% credible interval")
    return figure


def plot_ablation(study: StudyResults) -> Figure | None:
    """Plot the paired differences in each ablation table of `study`. Return None if it has none."""
    if not (tables := list(study.ablation.dropna(subset="gap").groupby("table", sort=False))):
        return None
    heights = [len(rows) + 0.5 for _, rows in tables]
    figure = Figure((5.6, 0.5 + 0.19 * sum(heights) + 0.3 * len(tables)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(panels, tables, strict=True):
        axes.axvline(0, color=GRAY, linewidth=0.8)
        _draw_intervals(axes, rows["variant"], rows[["gap", "gap_low", "gap_high"]])
        references = rows["reference"].unique()
        reference = references[0] if len(references) == 1 else "the previous variant"
        axes.set_title(f"{title}: against {reference}", loc="left")
    panels[-1].set_xlabel(
        f"Paired difference in {get_metric_name(study.spec.metric)} (percentage points),\n"
        "with 95% confidence interval"
    )
    return figure
