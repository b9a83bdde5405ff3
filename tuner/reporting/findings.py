"""Text about sensitivity curves and ablations, for both the terminal and the HTML report."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from search_spaces.space import Range
from tuner.reporting.formatting import (
    format_count,
    format_interval,
    format_percent,
    format_point,
    format_setting,
    get_metric_name,
    to_records,
)
from tuner.storage.study_spec import MIN_SENSITIVITY_TRIALS, StudySpec

if TYPE_CHECKING:
    import pandas as pd

    from tuner.analysis.results import StudyResults

EDGE_FRACTION, INNER_FRACTION = 0.05, 0.2  # of a hyperparameter's range
MIN_TRIALS_PER_HYPERPARAMETER = 5  # with fewer, estimated curves are imprecise


def _find_rising_bound(curve: pd.DataFrame, domain: Range) -> str | None:
    """Return "lower" or "upper" if `curve` peaks at that bound, and is lower just inside it."""
    curve = curve[curve["mean"].notna() & curve["value"].between(domain.low, domain.high)]
    if curve.empty:
        return None
    positions = curve["value"].map(domain.normalize_value)
    for bound, distances in (("lower", positions), ("upper", 1 - positions)):
        inner = curve[distances >= INNER_FRACTION].sort_values("value", ascending=bound == "lower")
        if (
            distances.iloc[curve["mean"].argmax()] <= EDGE_FRACTION
            and (inner["gap_high"][:1] < 0).any()
        ):
            return bound
    return None


def describe_edge_values(study: StudyResults) -> list[str]:
    """Return a warning for each best value outside its range, and each curve rising at a bound."""
    if not (winner := study.ranking.get_best_candidate()):
        return []
    rules, lines = study.spec.settings_class.get_rules(), []
    for name, domain in study.spec.space.varied.items():
        if (value := winner.config.settings[name]) not in domain:
            lines.append(
                f"The best {name}, {format_setting(value)}, is outside the search space. "
                "Any estimated curves pass through the best sampled trial."
            )
        elif isinstance(domain, Range):
            bound = _find_rising_bound(study.curve(name), domain)
            is_movable = {
                "lower": domain.low > rules[name].least,
                "upper": domain.high < rules[name].most,
            }
            if bound and is_movable[bound]:
                lines.append(
                    f"The score still rises at the {bound} bound of the range of {name}, {domain}. "
                    "To search a wider one, repeat the search with --space FILE --revise."
                )
    return lines


def describe_estimate_limits(study: StudyResults) -> list[str]:
    """Return the reason, if any, that the estimated curves of `study` are missing or imprecise."""
    if not (varied_count := len(study.spec.space.varied)):
        return ["No hyperparameter was varied, so there are no estimated curves."]
    table = study.sensitivity
    if not (trial_count := int(table["n"][table["kind"] == "estimated"].sum() / varied_count)):
        return [
            f"Too few trials to estimate sensitivity: it needs {MIN_SENSITIVITY_TRIALS} scored "
            "trials in the search space, including a completed one."
        ]
    if trial_count < MIN_TRIALS_PER_HYPERPARAMETER * varied_count:
        return [
            f"With only {format_count(trial_count, 'trial')} for "
            f"{format_count(varied_count, 'hyperparameter')}, the estimated curves are imprecise. "
            "A sweep measures them."
        ]
    return []


def summarize_estimates(study: StudyResults) -> list[str]:
    """Return lines with the conclusions and most important hyperparameters, and any warnings."""
    from tuner.reporting.conclusion_text import summarize_conclusions  # it imports scipy

    significant = [
        f"{row['parameter']} {format_interval(row['importance'], row['low'], row['high'])}"
        for row in to_records(study.importance)
        if row["low"] > 0
    ]
    lines = [f"Hyperparameter importance, in percentage points: {', '.join(significant[:3])}"]
    return [
        *summarize_conclusions(study),
        *(lines if significant else []),
        *describe_estimate_limits(study),
        *describe_edge_values(study),
    ]


def describe_stale_measurements(study: StudyResults, table: pd.DataFrame) -> list[str]:
    """Return a warning for each former winner of `study` that rows of `table` are centered on."""
    winner = study.ranking.get_best_candidate()
    return [
        f"Some points were measured around trial {trial}, which is no longer the best."
        for trial in sorted(set(table["around"]) - {winner.trial if winner else None})
    ]


def _format_heading(spec: StudySpec, reference: str) -> str:
    return (
        f"{get_metric_name(spec.metric).capitalize()} [90% confidence interval over seeds], "
        f"and paired difference from {reference}:"
    )


def _format_measurement(row: dict[str, Any]) -> str:
    if row["broken"]:
        return f"diverged or failed on {row['broken']} of {format_count(row['n'], 'seed')}"
    gap = format_interval(row["gap"], row["gap_low"], row["gap_high"], "+")
    return f"{format_interval(row['mean'], row['low'], row['high']):<20} {gap:<22}"


def summarize_sweeps(study: StudyResults, names: Sequence[str]) -> list[str]:
    """Return lines with the measured curve of each hyperparameter in `names`."""
    lines = [_format_heading(study.spec, "the best value")]
    for name in names:
        if (curve := study.curve(name, "measured")).empty:
            continue
        lines.append(f"{name}:")
        companion_rows = [
            row
            for metric in study.spec.settings_class.companion_metrics.get(name, ())
            for row in to_records(study.curve(name, "measured", metric))
        ]
        for point in to_records(curve):
            companions = ", ".join(
                f"{get_metric_name(row['metric'])} {format_interval(row['mean'])}"
                for row in companion_rows
                if row["value"] == point["value"] and not point["broken"]
            )
            outcome = f"{point['conclusion']:<12} {format_count(point['n'], 'seed'):<8}"
            cells = f"{format_point(point):<10} {_format_measurement(point)} {outcome}"
            lines.append(f"  {cells} {companions}".rstrip())
    return lines


def summarize_grid(study: StudyResults, names: Sequence[str]) -> list[str]:
    """Return lines with the measured mean at each combination of the hyperparameters `names`."""
    first, second = names
    rows = study.interactions.query(
        "kind == 'measured' and parameter_a == @first and parameter_b == @second"
    )
    table: dict[str, dict[str, str]] = {}
    for row in to_records(rows.sort_values(["value_a", "choice_a", "value_b", "choice_b"])):
        a, b = (
            format_point({key: row[f"{key}_{side}"] for key in ("value", "choice")})
            for side in "ab"
        )
        table.setdefault(a, {})[b] = format_percent(row["mean"])
    columns = list(dict.fromkeys(column for cells in table.values() for column in cells))
    lines = [f"{get_metric_name(study.spec.metric).capitalize()}, by {first} (rows) and {second}:"]
    for label, cells in {"": dict(zip(columns, columns, strict=True)), **table}.items():
        lines.append(
            f"  {label:<10}" + "".join(f" {cells.get(column, ''):>9}" for column in columns)
        )
    return lines


def summarize_ablations(study: StudyResults) -> list[str]:
    """Return lines with the ablation tables of `study`."""
    lines = [_format_heading(study.spec, "the reference variant [95%]")]
    for table_name, rows in groupby(to_records(study.ablation), lambda row: row["table"]):
        lines.append(table_name)
        for row in rows:
            is_compared = row["reference"] and row["verdict"] and not row["broken"]
            comparison = f"against {row['reference']}: {row['verdict']}" if is_compared else ""
            lines.append(f"  {row['variant']:<28} {_format_measurement(row)} {comparison}".rstrip())
    return lines
