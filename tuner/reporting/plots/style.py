"""The shared figure style: print-ready sizes and a colorblind-safe palette."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.figure
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes

from tuner import filesystem
from tuner.reporting.formatting import get_metric_name

# The Okabe-Ito palette. Series also differ in marker or line style, never in color alone.
BLUE, ORANGE, GREEN, GRAY, BLACK = "#0072B2", "#D55E00", "#009E73", "#999999", "#222222"
PAGE_WIDTH_INCHES, DPI = 7.2, 150  # the width is that of a two-column paper
CJK_FONT_NAME = re.compile(
    r"CJK|Source Han|WenQuanYi|PingFang|Hiragino|Heiti|YaHei|SimHei|SimSun|Arial Unicode|Fallback"
    r"|Noto Sans (SC|TC|JP|KR)|AR PL"
)
MAX_CJK_FONTS = 4
RC_PARAMS: Any = {
    "figure.constrained_layout.w_pad": 0.07,
    "figure.constrained_layout.h_pad": 0.06,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts
    "text.parse_math": False,  # a class name may contain dollar signs
}


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook can display without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        return render_figure(self, "png")


@cache
def _find_cjk_fonts() -> list[str]:
    """Return the installed fonts for Chinese, Japanese and Korean, as fallbacks for DejaVu Sans."""
    manager = font_manager.fontManager
    # Matplotlib's list of fonts is cached, and so lacks those that were installed later.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # an unsupported font, such as a bitmap one
            manager.addfont(path)
    return sorted({font.name for font in manager.ttflist if CJK_FONT_NAME.search(font.name)})[
        :MAX_CJK_FONTS
    ]


@contextmanager
def apply_style() -> Iterator[None]:
    """Use `RC_PARAMS` and matplotlib's defaults in the block, and not the user's matplotlibrc."""
    defaults = {
        key: value for key, value in matplotlib.rcParamsDefault.items() if "backend" not in key
    }
    fonts = {"font.family": ["DejaVu Sans", *_find_cjk_fonts()]}
    with matplotlib.rc_context(defaults | RC_PARAMS | fonts), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def create_panels(
    count: int, width: float, height: float, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `count` axes of about `width` by `height` inches, in the fewest rows."""
    row_count = math.ceil(count / (PAGE_WIDTH_INCHES // width))
    column_count = math.ceil(count / row_count)
    size = (min(PAGE_WIDTH_INCHES, column_count * width + 0.9), row_count * height + 0.3)
    figure = Figure(size, layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False, **subplot_options).flat)
    for unused_axes in panels[count:]:
        unused_axes.remove()
    return figure, panels[:count]


def format_score_label(metric: str) -> str:
    """Return the axis label for the column `metric`, with its unit."""
    unit = "0 to 100" if "label-free" in get_metric_name(metric) else "%"
    return f"{get_metric_name(metric).capitalize()} ({unit})"


def draw_rug(axes: Axes, x: Any, marker: str, color: str, label: str, **line_style: Any) -> None:
    """Draw a `marker` at each position in `x` along the bottom of `axes`."""
    y, transform = [0.025] * len(x), axes.get_xaxis_transform()
    axes.plot(x, y, marker, color=color, label=label, transform=transform, mew=0.7, **line_style)


def set_log_axis(axes: Axes, low: float, high: float) -> None:
    """Give `axes` a logarithmic x axis, with decimal ticks for values from `low` to `high`."""
    axes.set_xscale("log")
    decades = math.log10(high / low)
    multiples = (1,) if decades > 1.9 else (1, 3) if decades > 1.2 else (1, 2, 5)
    locator = ticker.LogLocator(subs=multiples, numticks=5 if decades > 2.1 else 20)
    axes.xaxis.set_major_locator(locator if decades > 0.7 else ticker.MaxNLocator(4))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def add_shared_legend(figure: Figure) -> None:
    """Add one legend below all the axes of `figure`, with each label once."""
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    # A legend handle is about 0.45 inches wide, and a character 0.055.
    width = sum(0.45 + 0.055 * len(label) for label in handles)
    column_count = math.ceil(len(handles) / math.ceil(1.1 * width / figure.get_figwidth()))
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=column_count, columnspacing=1.2
    )


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` encoded in `file_format`, without a timestamp."""
    with apply_style():
        figure.savefig(
            buffer := io.BytesIO(), format=file_format, dpi=DPI, metadata={"CreationDate": None}
        )
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> bytes:
    """Write `figure` to `path` with the suffixes .png and .pdf, and return the PNG."""
    filesystem.write_output(path.with_suffix(".png"), png := render_figure(figure, "png"))
    figure.set_layout_engine(None)  # reuses the layout, which takes half of the rendering time
    filesystem.write_output(path.with_suffix(".pdf"), render_figure(figure, "pdf"))
    return png
