"""Heat maps of the score over two hyperparameters."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from trainables.errors import UserError
from tuner.analysis.results import StudyResults
from tuner.reporting.formatting import format_point, to_records
from tuner.reporting.plots import style
from tuner.reporting.plots.style import Figure

MAX_PANELS, MAX_TICKS, MAX_ANNOTATED_SIDE = 6, 9, 6


def _compute_axis_indices(rows: pd.DataFrame, side: str) -> tuple[pd.Series, list[str]]:
    """Return each row's index on the axis of `side`, which is "a" or "b", and the axis's labels."""
    points = rows[[f"value_{side}", f"choice_{side}"]].set_axis(["value", "choice"], axis=1)
    return points.groupby(["value", "choice"], dropna=False).ngroup(), [
        format_point(point)
        for point in to_records(points.drop_duplicates().sort_values(["value", "choice"]))
    ]


def _draw_heat_map(
    axes: Axes, rows: pd.DataFrame, sides: str, limits: tuple[float, float]
) -> AxesImage:
    (x, x_labels), (y, y_labels) = (_compute_axis_indices(rows, side) for side in sides)
    scores = 100 * rows.assign(x=x, y=y).pivot(index="y", columns="x", values="mean")
    image = axes.imshow(scores, origin="lower", aspect="auto", vmin=limits[0], vmax=limits[1])
    for axis, labels, side in zip(
        (axes.xaxis, axes.yaxis), (x_labels, y_labels), sides, strict=True
    ):
        ticks = range(0, len(labels), len(labels) // MAX_TICKS + 1)
        axis.set_ticks(ticks, [labels[index][-16:] for index in ticks], size=6)
        axis.set_label_text(rows[f"parameter_{side}"].iloc[0])
    axes.tick_params("x", rotation=45, rotation_mode="xtick")
    axes.set_title("{kind}, around trial {around}".format_map(rows.iloc[0]))
    if max(scores.shape) <= MAX_ANNOTATED_SIDE:
        for column, row, score in zip(x, y, 100 * rows["mean"], strict=True):
            is_dark = score < sum(limits) / 2
            text = "failed" if pd.isna(score) else f"{score:.1f}"
            axes.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                size=6,
                color="white" if is_dark else "black",
            )
    return image


def plot_interactions(study: StudyResults, names: Sequence[str] = ()) -> Figure | None:
    """Plot the pair `names`, or all pairs. A measured grid replaces its estimated surface."""
    table = study.interactions.sort_values("kind", ascending=False, kind="stable")
    surfaces: dict[frozenset, pd.DataFrame] = {}
    for (*pair, _), rows in table.groupby(["parameter_a", "parameter_b", "kind"], sort=False):
        surfaces.setdefault(frozenset(pair), rows)
    if names and frozenset(names) not in surfaces:
        raise UserError(
            f"{study.directory} has no surface over {' and '.join(names)}. To measure one, run "
            f"sweep with {' '.join(names)} --grid."
        )
    selected = [surfaces[frozenset(names)]] if names else list(surfaces.values())[:MAX_PANELS]
    if not selected or (means := 100 * pd.concat(selected)["mean"]).isna().all():
        return None
    # The scale spans at least two tolerances, so that a flat surface looks flat.
    limits = min(means.min(), means.max() - 200 * study.spec.tolerance), means.max()
    figure, panels = style.create_panels(len(selected), 2.3, 2.2)
    for axes, rows in zip(panels, selected, strict=True):
        is_swapped = bool(names) and names[0] != rows["parameter_a"].iloc[0]
        image = _draw_heat_map(axes, rows, "ba" if is_swapped else "ab", limits)
    figure.colorbar(image, ax=panels, label=style.format_score_label(study.spec.metric))
    return figure
