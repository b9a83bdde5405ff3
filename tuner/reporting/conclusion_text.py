"""Sentences that state what a study's sensitivity curves show, and what is undetermined."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from tuner.analysis.conclusions import EQUIVALENT, UNDETERMINED, WORSE
from tuner.reporting.formatting import (
    format_command,
    format_point,
    get_metric_name,
    to_records,
)
from tuner.storage.study_spec import MAX_ADAPTIVE_SEEDS

if TYPE_CHECKING:
    import pandas as pd

    from tuner.analysis.results import StudyResults

NORMAL_QUANTILE = 1.96  # of a 95% interval


def format_values(curve: pd.DataFrame, conclusion: str) -> str:
    """Format the values of `curve` that have `conclusion`, with consecutive numbers as ranges."""
    points: list[dict[str, Any]] = to_records(curve)
    parts = []
    for is_selected, segment in groupby(points, lambda point: point["conclusion"] == conclusion):
        labels = [format_point(point) for point in segment] if is_selected else []
        is_range = points[0]["choice"] is None and len(labels) > 1
        parts += [f"{labels[0]} to {labels[-1]}"] if is_range else labels
    return ", ".join(parts)


def select_curve(study: StudyResults, name: str) -> pd.DataFrame:
    """Return the measured curve of `name`, unless it is stale or only the estimate concludes."""
    estimated, measured = (study.curve(name, kind) for kind in ("estimated", "measured"))
    best_trial = getattr(study.ranking.get_best_candidate(), "trial", None)
    is_informative = (measured["conclusion"] != UNDETERMINED) & (measured["around"] == best_trial)
    return measured if estimated.empty or is_informative.any() else estimated


def describe_curve(curve: pd.DataFrame) -> str:
    """Return the conclusion of one curve, as a predicate of its hyperparameter."""
    equivalent, worse = (format_values(curve, conclusion) for conclusion in (EQUIVALENT, WORSE))
    if worse:
        return f"matters: keep it within {equivalent}" if equivalent else f"matters: avoid {worse}"
    if set(curve["conclusion"]) == {EQUIVALENT}:
        is_partial = curve["kind"].iloc[0] == "measured" and curve["choice"].isna().all()
        return (
            f"is equivalent from {equivalent}"
            if is_partial
            else "is equivalent over its whole range"
        )
    return (
        f"is undetermined, but equivalent within {equivalent}" if equivalent else "is undetermined"
    )


def list_curves(study: StudyResults) -> dict[str, pd.DataFrame]:
    """Return the curve of each hyperparameter that has one, the most important first."""
    names = dict.fromkeys([*study.importance["parameter"], *study.sensitivity["parameter"]])
    return {name: curve for name in names if not (curve := select_curve(study, name)).empty}


def describe_tolerance(study: StudyResults) -> str:
    """Return the tolerance of the conclusions, and the sampling error that they exclude."""
    spec, best = study.spec, study.ranking.get_best_candidate()
    text = (
        f"Equivalent values lose less than {100 * spec.tolerance:g} percentage point"
        f"{'s' * (spec.tolerance != 0.01)} of {get_metric_name(spec.metric)}, "
        "with the others at the best config."
    )
    if spec.label_free or not best:
        return text
    size = spec.sizes["validation"]
    error = NORMAL_QUANTILE * (best.score * (1 - best.score) / size) ** 0.5
    return (
        f"{text} That holds for these {size:,} images, whose sampling error is ±{100 * error:.1f}."
    )


def suggest_sweep(study: StudyResults) -> str | None:
    """Return the command that would determine the remaining conclusions, if there are any."""
    curves = list_curves(study)
    names = [name for name, curve in curves.items() if (curve["conclusion"] == UNDETERMINED).any()]
    if not (names := [name for name in names if name in study.spec.ranges]):
        return None
    seed_counts = [curves[name].query("kind == 'measured'")["n"].to_numpy() for name in names]
    # A sweep that has reached its limit on seeds would add nothing.
    is_exhausted = all(counts.max(initial=0) >= MAX_ADAPTIVE_SEEDS for counts in seed_counts)
    seeds = ["--seeds", 2 * max(map(max, seed_counts))] if is_exhausted else []
    names = [] if set(names) == set(study.spec.space.varied) else names
    return format_command(
        "sweep", study.directory, *names, "--tolerance", study.spec.tolerance, *seeds
    )


def summarize_conclusions(study: StudyResults) -> list[str]:
    """Return a line for each distinct conclusion, their basis, and the command for the rest."""
    names_by_text: dict[str, list[str]] = {}
    for name, curve in list_curves(study).items():
        names_by_text.setdefault(describe_curve(curve), []).append(name)
    if not names_by_text:
        return []
    texts = sorted(names_by_text, key=lambda text: ("matters" not in text, "undetermined" in text))
    lines = [
        f"  {names[0]} {text}"
        if len(names := names_by_text[text]) == 1
        else f"  each of {', '.join(names)} {text}"
        for text in texts
    ]
    command = suggest_sweep(study)
    return [
        "Conclusions:",
        *lines,
        describe_tolerance(study),
        *([f"To determine the rest: {command}"] if command else []),
    ]
