"""Plots of estimated and measured hyperparameter sensitivity curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from search_spaces.space import Range
from tuner.analysis.results import StudyResults
from tuner.analysis.tables import get_point_columns
from tuner.reporting.plots import style
from tuner.reporting.plots.style import BLACK, BLUE, GRAY, ORANGE, Figure

MAX_RUG_MARKS = 300


class _SensitivityPanel:
    """Draws on `axes`, with the hyperparameter `name` of `study` on the x axis."""

    def __init__(self, axes: Axes, study: StudyResults, name: str) -> None:
        self.axes, self.study, self.name = axes, study, name
        spec, rows = study.spec, study.sensitivity[study.sensitivity["parameter"] == name]
        axes.set_xlabel(name)
        self.choices = [] if rows["value"].notna().all() else list(dict.fromkeys(rows["choice"]))
        if self.choices:
            labels = [choice[-16:] for choice in self.choices]
            axes.set_xticks(
                range(len(labels)), labels, rotation=30 if len("".join(labels)) > 20 else 0
            )
            axes.set_xlim(-0.5, len(labels) - 0.5)
            return
        values, domain = rows["value"], spec.ranges.get(name)
        min_positive, maximum = min(values[values > 0], default=1), values.max()
        if not (domain.log if isinstance(domain, Range) else maximum >= 30 * min_positive):
            is_integer = spec.settings_class.get_rules()[name].value_type is int
            axes.xaxis.set_major_locator(
                ticker.MaxNLocator(8 if is_integer else 4, integer=is_integer)
            )
        elif values.min() > 0:
            style.set_log_axis(axes, min_positive, maximum)
        else:
            axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(min_positive)))
            axes.xaxis.set_major_formatter("{x:g}")

    def _get_x_positions(self, rows: pd.DataFrame) -> np.ndarray:
        if not self.choices:
            return rows["value"].to_numpy(float)
        indices = {choice: index for index, choice in enumerate(self.choices)}
        return rows["choice"].map(indices).to_numpy(float)

    def _draw_error_bars(self, rows: pd.DataFrame, choice_offset: float, **line_style: Any) -> None:
        x = self._get_x_positions(rows) + (choice_offset if self.choices else 0)
        self.axes.plot(
            x, 100 * rows["mean"], linestyle="none" if self.choices else "-", **line_style
        )
        self.axes.vlines(
            x, 100 * rows["low"], 100 * rows["high"], line_style["color"], lw=1, zorder=3
        )

    def draw_estimated_curve(self) -> None:
        """Draw the surrogate's curve and band, and a rug plot of the sampled values."""
        if (rows := self.study.curve(self.name, "estimated")).empty:
            return
        label = "estimated, 90% credible interval"
        if rows["choice"].notna().all():
            return self._draw_error_bars(rows, -0.1, color=BLUE, marker="s", label=label)
        x = self._get_x_positions(rows)
        self.axes.fill_between(
            x, 100 * rows["low"], 100 * rows["high"], color=BLUE, alpha=0.18, linewidth=0
        )
        self.axes.plot(x, 100 * rows["mean"], color=BLUE, label=label)
        trials = self.study.trials.query("phase == 'search' and state != 'failed'")
        values = trials[self.name].to_numpy(float)
        style.draw_rug(self.axes, values[:: len(values) // MAX_RUG_MARKS + 1], "|", GRAY, "trials")

    def draw_measured_curve(self, metric: str = "") -> None:
        """Draw a sweep's values of `metric`, which is the study's objective by default."""
        if (rows := self.study.curve(self.name, "measured", metric)).empty:
            return
        label = "measured, 90% confidence interval"
        self._draw_error_bars(rows, 0.1, color=ORANGE, marker="o", label=label)
        if (failed_x := self._get_x_positions(rows[rows["broken"] > 0])).size:
            style.draw_rug(self.axes, failed_x, "x", ORANGE, "diverged or failed")
        best_trial = getattr(self.study.ranking.get_best_candidate(), "trial", 0)
        if (parent_trial := rows["around"].iloc[0]) != best_trial:
            self.axes.set_title(f"measured around trial {parent_trial}")

    def draw_config_lines(self) -> None:
        """Draw vertical lines at the values of the best config and of the reference config."""
        spec, (left, right) = self.study.spec, self.axes.get_xlim()
        for value, linestyle, label in (
            (self.study.get_best_settings()[self.name], "--", "best config"),
            (spec.reference_config.settings[self.name], ":", spec.reference_name),
        ):
            (x,) = self._get_x_positions(pd.DataFrame([get_point_columns(spec, self.name, value)]))
            if left <= x <= right:
                self.axes.axvline(
                    x, color=BLACK, linestyle=linestyle, linewidth=0.8, label=label, zorder=1
                )


def _set_y_limits(axes: Axes, rows: pd.DataFrame) -> None:
    """Show every mean and interval, with space for the rug plot below them."""
    if rows["mean"].isna().all():
        return
    values = 100 * rows[["mean", "low", "high"]].to_numpy(float)
    low, high = np.nanmin(values), np.nanmax(values)
    margin = max(high - low, 1) / 20
    axes.set_ylim(low - 2 * margin, high + margin)


def plot_sensitivity(study: StudyResults, names: Sequence[str] = ()) -> Figure | None:
    """Plot the curves of the hyperparameters `names`, or of all. Return None if there are none."""
    table = study.sensitivity[study.sensitivity["metric"] == study.spec.metric]
    names = names or list(dict.fromkeys([*study.importance["parameter"], *table["parameter"]]))
    if not names:
        return None
    side = 1.75 if len(names) > 3 else 2.2
    figure, panels = style.create_panels(len(names), side, side, sharey=True)
    for axes, name in zip(panels, names, strict=True):
        panel = _SensitivityPanel(axes, study, name)
        panel.draw_estimated_curve()
        panel.draw_measured_curve()
        panel.draw_config_lines()
    _set_y_limits(panels[0], table[table["parameter"].isin(names)])
    figure.supylabel(style.format_score_label(study.spec.metric), fontsize=8)
    style.add_shared_legend(figure)
    return figure


def plot_threshold(study: StudyResults) -> Figure | None:
    """Plot a sweep with its companion metrics, such as mask rate and purity for UARN's `tau`.

    Return None if `study` has no such sweep.
    """
    curve_keys = [
        (name, metric)
        for name, metrics in study.spec.settings_class.companion_metrics.items()
        for metric in (*metrics, study.spec.metric)
        if study.curve(name, "measured", metric)["mean"].notna().any()
    ]
    if not curve_keys:
        return None
    figure, panels = style.create_panels(len(curve_keys), 2.2, 2)
    for axes, (name, metric) in zip(panels, curve_keys, strict=True):
        panel = _SensitivityPanel(axes, study, name)
        panel.draw_measured_curve(metric)
        panel.draw_config_lines()
        axes.set_ylabel(style.format_score_label(metric))
    style.add_shared_legend(figure)
    return figure
