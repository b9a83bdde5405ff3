"""The method-by-task table of `compare`, as Markdown or LaTeX."""

import re
from collections import Counter
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tuner.reporting.formatting import format_interval, format_percent, to_records

if TYPE_CHECKING:
    import pandas as pd

LATEX_COMMANDS = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX_COMMANDS |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}
NOTE = (
    "Test accuracy (%), with 95% confidence intervals over images and seeds. A difference is "
    "paired with the first study or model on the same images, and * marks a significant one."
)


def _format_cell(row: dict[str, Any]) -> str:
    if row["low"] is None:  # a label-free merit is no accuracy
        return "no labels" if row["mean"] is not None else row["verdict"] or "no labels"
    suffix = " (validation)" if row["metric"] == "val_accuracy" else ""
    return format_interval(row["mean"], row["low"], row["high"]) + suffix


def _format_difference(row: dict[str, Any]) -> str:
    if row["lead"] is None:
        return ""
    is_significant = row["lead_low"] > 0 or row["lead_high"] < 0
    return (
        format_interval(row["lead"], row["lead_low"], row["lead_high"], "+") + "*" * is_significant
    )


def _build_cells(table: pd.DataFrame) -> list[list[str]]:
    """Return the header and a row for each method, followed by a row of its differences."""
    rows = to_records(table)
    counts = Counter((row["method"], row["task_name"]) for row in rows)
    tasks = list(dict.fromkeys(row["task_name"] for row in rows))
    by_label: dict[str, dict[str, dict[str, Any]]] = {}
    for row in rows:
        is_ambiguous = counts[row["method"], row["task_name"]] > 1
        label = f"{row['method']} ({row['study']})" if is_ambiguous else row["method"]
        by_label.setdefault(label, {})[row["task_name"]] = row
    has_mean = len(tasks) > 1
    cells = [["Method", *tasks, *["Mean"] * has_mean]]
    for label, by_task in by_label.items():
        means = [row["mean"] for row in by_task.values() if row["metric"] == "test_accuracy"]
        mean = format_percent(fmean(means)) if len(means) == len(tasks) else ""
        scores, differences = (
            [format_cell(by_task[task]) if task in by_task else "" for task in tasks]
            for format_cell in (_format_cell, _format_difference)
        )
        cells.append([label, *scores, *[mean] * has_mean])
        if any(differences):
            cells.append(["difference", *differences, *[""] * has_mean])
    return cells


def format_markdown(table: pd.DataFrame) -> str:
    """Return the result of `compare_results` as a Markdown table, with a note below it."""

    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_|<>&]|\](?=\()", r"\\\g<0>", " ".join(text.split()))

    header, *rows = ([*map(escape_text, row)] for row in _build_cells(table))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([*lines, "", escape_text(NOTE)])


def format_latex(table: pd.DataFrame) -> str:
    """Return the result of `compare_results` as a `tabular`, which needs the package booktabs."""

    def escape_text(text: str) -> str:
        return re.sub(
            r"[\\~^<>|\[&%$#_{}]",
            lambda match: LATEX_COMMANDS.get(match[0], f"\\{match[0]}"),
            " ".join(text.split()),
        )

    cells = _build_cells(table)
    header, *rows = (" & ".join(map(escape_text, row)) + r" \\" for row in cells)
    begin = rf"\begin{{tabular}}{{l{'c' * (len(cells[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([f"% {NOTE}", *lines])
