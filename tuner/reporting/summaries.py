"""Text about a study's progress and final result, for both the terminal and the HTML report."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.analysis.ranking import TrialRanking
from tuner.reporting.formatting import (
    format_assignments,
    format_command,
    format_count,
    format_interval,
    format_percent,
    get_metric_name,
)
from tuner.reporting.resume_command import format_resume_command
from tuner.storage.run_store import MeasurementPoint, Run
from tuner.storage.study_spec import BEST_CONFIG_FILE, CONFIRM_SEEDS, StudySpec

if TYPE_CHECKING:
    from tuner.analysis.verdict import VerdictRow

TOP_TRIAL_COUNT = 3


def describe_run(run: Run, score_column: str, label: str = "") -> str:
    """Return a status line for `run`, whose objective is `score_column`, ending with `label`."""
    role = {
        "confirm": f"confirms {run.parent}",
        "baseline": "source-only",
        "final": f"seed {run.config.seed}",
    }.get(run.phase, run.phase)
    noun = "run" if run.phase == "final" else "trial"
    score_name = "label-free" if score_column == "label_free" else "validation"
    outcome = " ".join((run.error or f"{score_name} {format_percent(run.objective)}").split())
    progress = f"step {run.steps}/{run.config.steps}"
    return (
        f"{noun} {run.trial:<4} {role:<12} {run.state:<9} {progress:<15} {outcome}  {label}"
    ).rstrip()


def summarize_search(ranking: TrialRanking) -> list[str]:
    """Return lines with the number of search trials in each state, and the top trials."""
    spec, state_counts = ranking.spec, Counter(run.state for run in ranking.search_runs)
    ended_count = sum(run.has_ended for run in ranking.search_runs)
    total = f" of {ranking.trial_count}" if ranking.trial_count else ""
    states = ", ".join(f"{count} {state}" for state, count in sorted(state_counts.items()))
    lines = [f"Search trials: {ended_count}{total} ended" + (f" ({states})" if states else "")]
    if candidates := ranking.rank_candidates()[:TOP_TRIAL_COUNT]:
        order = ", confirmed trials first" if candidates[0].confirmed else ""
        lines.append(f"Top trials by {get_metric_name(spec.metric)}{order}:")
    for candidate in candidates:
        trial, score = candidate.trial, format_percent(candidate.score)
        settings = {name: candidate.config.settings[name] for name in spec.space.varied}
        seeds = f"{CONFIRM_SEEDS} seeds" if candidate.confirmed else "1 seed "
        label = (
            spec.reference_name
            if trial == ranking.reference_trial
            else format_assignments(settings)
        )
        lines.append(f"  trial {trial:<4} {score:>5}  {seeds}  {label}")
    return lines


def summarize_measurements(ranking: TrialRanking, points: Sequence[MeasurementPoint]) -> list[str]:
    """Return lines with the progress of the sweeps and ablations that `points` belong to."""
    lines = []
    for phase in ("sweep", "ablation"):
        ended_count, total = ranking.count_measurement_runs(
            [point for point in points if point.phase == phase]
        )
        if total:
            hint = " Its command resumes the remaining runs." if ended_count < total else ""
            lines.append(
                f"{phase.capitalize()}: {ended_count:,} of {format_count(total, 'run')} ended."
                + hint
            )
    return lines


def format_verdict_heading(spec: StudySpec) -> str:
    """Return the caption of the verdict table: its metric, sample sizes and confidence level."""
    from tuner.analysis.intervals import CONFIDENCE_LEVEL  # it imports scipy

    split = "test" if spec.sizes["test"] else "validation"
    if not spec.sizes[split]:
        return f"Mean label-free merit on {CONFIRM_SEEDS} new seeds. It is not an accuracy:"
    return (
        f"{split.capitalize()} accuracy on {spec.sizes[split]:,} images and {CONFIRM_SEEDS} new "
        f"seeds, with {CONFIDENCE_LEVEL:.0%} confidence intervals over both:"
    )


def format_verdict_cells(row: VerdictRow) -> tuple[str, str, str, str]:
    """Return the config name, the score, the winner's lead and the verdict of `row` as text."""
    return (
        f"tuned (trial {row.trial})" if row.config == "tuned" else row.config,
        format_interval(row.mean, row.low, row.high),
        format_interval(row.lead, row.lead_low, row.lead_high, "+"),
        row.verdict,
    )


def format_headline(rows: Sequence[VerdictRow]) -> str:
    """Return the verdict `rows`, winner first, as one or two sentences."""
    if not rows:
        return "No config has been confirmed on new seeds, so there is no verdict yet."
    winner, *others = rows
    names = {"tuned": "The tuned config", "source-only": "Source-only training"}
    name = names.get(winner.config, f"Trial {winner.trial} ({winner.config})")
    if winner.low is None:
        higher = [row.config for row in others if (row.mean or 0) > (winner.mean or 0)]
        caveat = f", though {higher[0]} scored higher" if higher else ""
        return f"{name} was selected without labels{caveat}. Its accuracy is unknown."
    comparisons = [_describe_lead(row, row.lead) for row in others if row.lead is not None]
    result = f"{name} reaches {format_percent(winner.mean)}% {get_metric_name(winner.metric)}."
    return f"{result} It {', and '.join(comparisons)}." if comparisons else result


def _describe_lead(row: VerdictRow, lead: float) -> str:
    names = {"tuned": "the tuned config", "source-only": "source-only"}
    name = names.get(row.config, f"the {row.config}")
    if row.verdict == "not distinguishable":
        return f"shows no significant difference from {name}"
    direction = "better" if lead > 0 else "worse"
    return f"is {format_percent(abs(lead))} percentage points {direction} than {name}"


def describe_selection(ranking: TrialRanking) -> list[str]:
    """Return lines that explain how the winner of `ranking` was selected, with any caveats."""
    spec, winner, lines = ranking.spec, ranking.get_best_candidate(), []
    if winner is None:
        return ["No trial has completed."]
    if not winner.confirmed:
        lines += [winner.describe(spec), "The best score of a search is an optimistic estimate."]
    elif ranking.get_fallback():
        lines.append(
            "The best config did not beat training without adaptation in both merit and agreement "
            f"between seeds, so {BEST_CONFIG_FILE} contains source-only. To compare them by "
            "accuracy, label some images for --val."
        )
    elif winner.trial == ranking.reference_trial:
        has_finalists = any(
            run.phase == "confirm" and run.parent != winner.trial
            for run in ranking.runs[winner.trial :]
        )
        reason = "No finalist scored higher" if has_finalists else "No other config completed"
        lines.append(
            f"{reason}, so {BEST_CONFIG_FILE} contains trial {winner.trial}: {spec.reference_name}."
        )
    if winner.confirmed and ranking.children["baseline", winner.trial]:
        lines.append("Source-only uses the top trial's network, augmentation, lr and dropout.")
    if short_count := len(ranking.search_runs) - len(ranking.current_runs):
        lines.append(
            f"Not ranked: {format_count(short_count, 'shorter trial')} from before --revise."
        )
    defaults = spec.settings_class.get_recipe_defaults(spec.reference_config.recipe)
    if fixed := {
        name: value for name, value in spec.space.fixed.items() if value != defaults[name]
    }:
        lines.append(
            f"You fixed {format_assignments(fixed)} for every run, {spec.reference_name} included."
        )
    return [*lines, _describe_label_usage(spec)]


def summarize_verdict(ranking: TrialRanking) -> list[str]:
    """Return the closing lines of a search: failures, the verdict table and the caveats."""
    winner, lines = ranking.get_best_candidate(), []
    if failed := [run for run in ranking.runs if run.state == "failed"]:
        trial, message = failed[-1].trial, " ".join(str(failed[-1].error).split())
        lines += [f"{format_count(len(failed), 'run')} failed. Trial {trial}: {message}", ""]
    if winner and winner.confirmed:
        from tuner.analysis.verdict import build_verdict_rows  # it imports scipy

        lines.append(format_verdict_heading(ranking.spec))
        for name, score, lead, verdict in map(format_verdict_cells, build_verdict_rows(ranking)):
            score_cell = f" {score.replace(' [', '  ['):<21}" if score else ""
            lines.append(
                f"  {name:<18} {score_cell}{verdict}{f': {lead}' if lead else ''}".rstrip()
            )
    return [*lines, *describe_selection(ranking)]


def _describe_label_usage(spec: StudySpec) -> str:
    validation_size, test_size = spec.sizes["validation"], spec.sizes["test"]
    if not validation_size and not test_size:
        return (
            "With no target labels, its accuracy is unknown, and so is whether adaptation helped. "
            "To measure it, label some target images and pass them to train with --test."
        )
    if spec.label_free:
        return "Model selection used no target labels."
    if test_size:
        return f"Model selection used {validation_size:,} target labels, none from the test set."
    return (
        f"There is no test set. The same {validation_size:,} target labels selected the winner, "
        "so its validation accuracy is optimistic."
    )


def suggest_next_commands(study_directory: Path, ranking: TrialRanking) -> list[str]:
    """Return the commands that resume the study in `study_directory` and train its winner."""
    lines = []
    if not ranking.is_finished():
        lines.append(f"To resume: {format_resume_command(ranking.spec.command, study_directory)}")
    if ranking.get_best_candidate():
        lines.append(
            "Train the final model: " + format_command("train", study_directory / BEST_CONFIG_FILE)
        )
    return lines
