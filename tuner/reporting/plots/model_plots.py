"""Plots of a trained model: the confusion matrix, t-SNE of its features and its attention maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from safetensors.numpy import load_file
from threadpoolctl import threadpool_limits

from tuner.reporting.plots import style
from tuner.reporting.plots.style import BLACK, BLUE, ORANGE, Figure

VisualizationData = Mapping[str, np.ndarray]
MAX_TICK_CLASSES, MAX_ANNOTATED_CLASSES, MAX_LEGEND_CLASSES = 65, 15, 12
MAX_MATRIX_CELLS = 1000  # per side, which is all that a page can resolve
# Paul Tol's muted color scheme, and black.
CLASS_COLORS = "332288 CC6677 DDCC77 117733 88CCEE 882255 44AA99 999933 AA4499 000000".split()  # noqa: SIM905
CLASS_MARKERS = "o^sDvP*"


def _truncate_name(name: str, max_length: int = 18) -> str:
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def _get_target_labels(data: VisualizationData) -> tuple[str, np.ndarray | None]:
    """Return the name and the labels of the test set, or else of the validation set."""
    split = "test" if "test_labels" in data else "validation"
    return split, data.get(f"{split}_labels")


def plot_confusion_matrix(data: VisualizationData, classes: Sequence[str]) -> Figure | None:
    """Plot the row-normalized confusion matrix of `classes`. Return None if `data` is unlabeled."""
    split, labels = _get_target_labels(data)
    if labels is None:
        return None
    class_count = len(classes)
    classes_per_cell = -(-class_count // MAX_MATRIX_CELLS)
    counts = np.zeros((-(-class_count // classes_per_cell),) * 2)
    np.add.at(counts, (labels // classes_per_cell, data["predicted"] // classes_per_cell), 1)
    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    side = float(np.clip(1.6 + 0.2 * class_count, 3, style.PAGE_WIDTH_INCHES - 0.7))
    figure = Figure((side + 0.7, side), layout="constrained")
    axes = figure.subplots()
    extent = (-0.5, class_count - 0.5, class_count - 0.5, -0.5)
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, extent=extent)
    figure.colorbar(image, label="Percentage of the true class", shrink=0.7)
    axes.set(
        xlabel="Predicted class",
        ylabel="True class",
        title=f"Target {split} set ({len(labels):,} images)",
    )
    if class_count <= MAX_TICK_CLASSES:
        names, font_size = list(map(_truncate_name, classes)), 8 if class_count <= 31 else 5
        rotation = 90 if max(map(len, names)) > 2 else 0
        axes.set_xticks(range(class_count), names, rotation=rotation, size=font_size)
        axes.set_yticks(range(class_count), names, size=font_size)
    if class_count <= MAX_ANNOTATED_CLASSES:
        for y, x in np.argwhere(percentages >= 0.5).tolist():
            text, color = f"{percentages[y, x]:.0f}", "white" if percentages[y, x] > 55 else BLACK
            axes.text(x, y, text, ha="center", va="center", color=color, size=7)
    return figure


def _draw_points(axes: Axes, points: np.ndarray, color: str, marker: str, name: str) -> None:
    label = f" {name}"  # a legend omits any label that begins with an underscore
    axes.plot(*points.T, marker, color=color, ms=2.5, mew=0.6 * (marker == "x"), label=label)


def _add_legend(axes: Axes, column_count: int) -> None:
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, -0.07),
        ncols=column_count,
        markerscale=2,
        columnspacing=0.8,
        handletextpad=0,
    )


def plot_tsne(data: VisualizationData, classes: Sequence[str]) -> Figure | None:
    """Plot a t-SNE embedding of the features in `data`, colored by domain and by `classes`.

    Return None if the features are constant or not finite.
    """
    from sklearn.manifold import TSNE

    features = np.concatenate([data["source_features"], data["target_features"]])
    if not (np.isfinite(features).all() and np.ptp(features, axis=0).any()):
        return None
    tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=500, random_state=0)
    with threadpool_limits(1):  # more threads gain little, and are very slow on a busy machine
        points = tsne.fit_transform(features.astype(np.float32))
    _, true_labels = _get_target_labels(data)
    target_labels = (data["predicted"] if true_labels is None else true_labels)[data["target_rows"]]
    labels = np.concatenate([data["source_labels"], target_labels])
    source_count = len(data["source_labels"])
    figure, (domain_axes, class_axes) = style.create_panels(2, 3.15, 3.4)
    _draw_points(domain_axes, points[:source_count], BLUE, "o", "source")
    _draw_points(domain_axes, points[source_count:], ORANGE, "x", "target")
    for label in np.unique(labels):
        color = f"#{CLASS_COLORS[label % len(CLASS_COLORS)]}"
        marker, name = CLASS_MARKERS[label % len(CLASS_MARKERS)], _truncate_name(classes[label])
        _draw_points(class_axes, points[labels == label], color, marker, name)
    _add_legend(domain_axes, 2)
    if len(classes) <= MAX_LEGEND_CLASSES:
        _add_legend(class_axes, 5 if max(map(len, classes)) < 5 else 2)
    suffix = " (predicted for the target)" if true_labels is None else ""
    for axes, title in ((domain_axes, "By domain"), (class_axes, f"By class{suffix}")):
        axes.set(title=title, xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    return figure


def plot_attention(data: VisualizationData, classes: Sequence[str]) -> Figure | None:
    """Plot target images with their top two `classes`, and a row for each attention map in `data`.

    Return None if the method has no attention maps.
    """
    map_names = sorted(key.removeprefix("maps ") for key in data if key.startswith("maps "))
    if not map_names:
        return None
    image_count, margin = len(data["top_two"]), data["margin"][0]
    figure = Figure((1.3 + 0.74 * image_count, 0.75 * len(map_names) + 1.5), layout="constrained")
    grid = figure.subplots(len(map_names) + 1, image_count, squeeze=False)
    # The maps of one image share a color scale, so that a weak map looks weak.
    maxima = np.max([data[f"maps {name}"].max((1, 2)) for name in map_names], 0).clip(1e-12)
    for panels, name in zip(grid, [None, *map_names], strict=True):
        for index, axes in enumerate(panels):
            pixels = np.moveaxis(data[f"shown {name or map_names[0]}"][index], 0, 2)
            axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, extent=(0, 1, 0, 1))
            if name:
                axes.imshow(
                    data[f"maps {name}"][index] / maxima[index],
                    cmap="viridis",
                    vmin=0,
                    vmax=1,
                    alpha=0.7,
                    extent=(margin, 1 - margin, margin, 1 - margin),
                    interpolation="bilinear",
                )
            else:
                top_classes = (
                    _truncate_name(classes[label], 9) for label in data["top_two"][index]
                )
                axes.set_title("1st: {}\n2nd: {}".format(*top_classes), size=6)
            axes.set(xticks=[], yticks=[], frame_on=False, xlim=(0, 1), ylim=(0, 1))
        row_label = (
            name.partition(" ")[2].replace(", ", ",\n")
            if name
            else "Target image\nand predicted\nclasses"
        )
        panels[0].set_ylabel(row_label, rotation=0, ha="right", va="center")
    figure.colorbar(
        matplotlib.cm.ScalarMappable(cmap="viridis"),
        ax=grid,
        location="bottom",
        shrink=0.4,
        aspect=30,
        pad=0.02,
        label="Attention, relative to the column's maximum",
    )
    return figure


def save_model_plots(data_path: Path, classes: Sequence[str], output_directory: Path) -> None:
    """Save every plot that applies to a model, as PNG and PDF.

    Args:
        data_path: The safetensors file with the model's visualization data.
        classes: The class names.
        output_directory: The directory for the figures. It is created if it is missing.
    """
    data = load_file(data_path)
    output_directory.mkdir(exist_ok=True)
    for name, plot_function in {
        "confusion": plot_confusion_matrix,
        "tsne": plot_tsne,
        "attention": plot_attention,
    }.items():
        with style.apply_style():
            if figure := plot_function(data, classes):
                style.save_figure(figure, output_directory / name)
