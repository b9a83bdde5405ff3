"""Plots of a search: optimization history, learning curves and early-score rank correlation."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from tuner.analysis.results import StudyResults
from tuner.reporting.plots import style
from tuner.reporting.plots.style import BLACK, BLUE, GRAY, GREEN, ORANGE, Figure

MAX_CURVES = 300
MAX_VECTOR_POINTS = 1000  # more points are drawn smaller, and rasterized
# The minimum total in seconds, the unit in seconds, and the unit's name.
TIME_UNITS = ((7200, 3600, "hours"), (120, 60, "minutes"), (0, 1, "seconds"))


def plot_progress(study: StudyResults) -> Figure | None:
    """Plot the scores of `study` against training time. Return None if no trial has completed."""
    trials = study.get_search_trials().sort_values(["ended_at", "trial"])
    if not (trials["state"] == "complete").any():
        return None
    _, unit, unit_name = next(entry for entry in TIME_UNITS if trials["seconds"].sum() >= entry[0])
    trials = trials.assign(time=trials["seconds"].cumsum() / unit, score=100 * trials["objective"])
    complete = trials[trials["state"] == "complete"]
    figure, (axes,) = style.create_panels(1, 6.3, 2.3)
    is_dense = len(trials) > MAX_VECTOR_POINTS
    marker_style: dict[str, Any] = {"markersize": 1.5 if is_dense else 4, "rasterized": is_dense}
    axes.plot(
        complete["time"], complete["score"], "o", color=BLUE, label="complete", **marker_style
    )
    times, best = [*complete["time"], trials["time"].max()], list(complete["score"].cummax())
    axes.step(times, [*best, best[-1]], where="post", color=ORANGE, label="best so far")
    for score in complete["score"][complete["trial"] == study.ranking.reference_trial]:
        axes.axhline(
            score, color=BLACK, linestyle=":", linewidth=0.8, label=study.spec.reference_name
        )
    # A pruned trial's score is from an earlier step, so only its time is shown.
    for states, marker, color in ((["pruned"], "|", GRAY), (["diverged", "failed"], "x", BLACK)):
        if not (end_times := trials["time"][trials["state"].isin(states)]).empty:
            style.draw_rug(axes, end_times, marker, color, " or ".join(states), **marker_style)
    axes.margins(y=0.12)
    axes.set(
        xlim=(0, None),
        xlabel=f"Cumulative training time ({unit_name})",
        ylabel=style.format_score_label(study.spec.score_column),
    )
    style.add_shared_legend(figure)
    return figure


def _draw_curves(axes: Axes, scores: pd.DataFrame, trials: Any, **line_style: Any) -> None:
    """Draw the rows of `scores`, [trials, steps], that are in `trials`, with a dot at each end."""
    rows = scores[scores.index.isin(trials)]
    lines = [np.column_stack([rows.columns, row])[~np.isnan(row)] for row in rows.to_numpy()]
    if lines := [line for line in lines if len(line)]:
        axes.add_collection(LineCollection(lines, **line_style))
        x, y = np.array([line[-1] for line in lines]).T
        axes.scatter(x, y, s=5, color=line_style["color"], zorder=line_style.get("zorder", 2))


def plot_learning_curves(study: StudyResults) -> Figure | None:
    """Plot the learning curves of the search trials of `study`. Return None if it has none."""
    trials = study.get_search_trials()
    best_trial = getattr(study.ranking.get_best_candidate(), "trial", study.ranking.reference_trial)
    sample = trials.sample(min(len(trials), MAX_CURVES), random_state=0)
    is_shown = study.curves["trial"].isin(
        [*sample["trial"], study.ranking.reference_trial, best_trial]
    )
    if (curves := study.curves[is_shown].dropna(subset="objective")).empty:
        return None
    scores = 100 * curves.pivot(index="trial", columns="step", values="objective")
    figure, (axes,) = style.create_panels(1, 6.3, 2.6)
    for states, color, linestyle in (
        (["pruned"], GRAY, "-"),
        (["diverged", "failed"], GREEN, "--"),
        (["complete"], BLUE, "-"),
    ):
        group, label = sample["trial"][sample["state"].isin(states)], " or ".join(states)
        _draw_curves(axes, scores, group, color=color, label=label, lw=0.6, alpha=0.6, ls=linestyle)
    reference_style = {"color": BLACK, "linestyle": ":", "label": study.spec.reference_name}
    _draw_curves(axes, scores, [study.ranking.reference_trial], lw=1.5, zorder=3, **reference_style)
    if best_trial != study.ranking.reference_trial:
        _draw_curves(axes, scores, [best_trial], color=ORANGE, lw=2, zorder=3, label="best trial")
    for rung in study.spec.rungs:
        axes.axvline(rung, color=BLACK, linestyle="--", linewidth=0.8, label="ASHA rung")
    axes.set(xlabel="Step", ylabel=style.format_score_label(study.spec.score_column))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set_xlim(0, 1.02 * study.spec.reference_config.steps)
    # The lowest 5% of scores may be clipped, so that collapsed runs do not flatten the others.
    minimum, fifth_percentile, maximum = np.nanpercentile(scores, [0, 5, 100])
    margin = max(maximum - fifth_percentile, 1) / 20
    axes.set_ylim(max(minimum, fifth_percentile - 5 * margin) - margin, maximum + margin)
    style.add_shared_legend(figure)
    return figure


def plot_rank_correlation(study: StudyResults) -> Figure | None:
    """Plot early scores against final scores. Return None if `study` has too few trials."""
    if (table := study.foresight()).empty:
        return None
    spec, final_step = study.spec, study.spec.reference_config.steps
    trials = study.get_search_trials().query("state == 'complete'").set_index("trial")
    early_step = min(
        table["step"], key=lambda step: abs(step - (spec.first_rung or final_step / 2))
    )
    early_scores = study.curves[study.curves["step"] == early_step].set_index("trial")["objective"]
    figure, (correlation_axes, scatter_axes) = style.create_panels(2, 3.15, 2.1)
    correlation_axes.plot(table["step"], table["correlation"], "o-", color=BLUE)
    for rung in spec.rungs:
        correlation_axes.axvline(rung, color=BLACK, linestyle="--", linewidth=0.8)
    correlation_axes.set(
        xlabel="Step",
        ylabel="Rank correlation with\nthe final score",
        xlim=(0, final_step),
        ylim=(min(0, table["correlation"].min()) - 0.05, 1.05),
    )
    is_dense = len(trials) > MAX_VECTOR_POINTS
    x, y = 100 * early_scores.reindex(trials.index), 100 * trials["objective"]
    scatter_axes.scatter(x, y, 2 if is_dense else 12, BLUE, rasterized=is_dense)
    scatter_axes.set(
        xlabel=f"{style.format_score_label(spec.score_column)} at step {early_step:,}",
        ylabel=f"At step {final_step:,}",
    )
    return figure
