"""The final comparison of the winner with the reference config and the source-only baseline."""

from statistics import fmean
from typing import NamedTuple

from tuner.analysis import intervals
from tuner.analysis.ranking import TrialRanking, all_seeds_finished
from tuner.storage.run_store import Run


class VerdictRow(NamedTuple):
    """A row of verdict.parquet. The field names are its column names."""

    config: str
    trial: int  # the search trial that this config retrains, or takes its hyperparameters from
    metric: str
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    lead: float | None = None  # the winner's accuracy minus this row's, paired by seed and image
    lead_low: float | None = None
    lead_high: float | None = None
    verdict: str = ""  # the result of the comparison, or the reason that there is no mean


def _build_row(
    ranking: TrialRanking, name: str, trial: int, runs: list[Run], winner_runs: list[Run]
) -> VerdictRow:
    sizes = ranking.spec.sizes
    metric = (
        "test_accuracy" if sizes["test"] else "val_accuracy" if sizes["validation"] else "merit"
    )
    if not all_seeds_finished(runs):
        return VerdictRow(name, trial, metric, verdict="not run yet")
    if failure_count := sum(run.state != "complete" for run in runs):
        reason = f"diverged or failed on {failure_count} of {len(runs)} seeds"
        return VerdictRow(name, trial, metric, verdict=reason)
    if not (masks := intervals.stack_correct_masks(runs)).size:
        return VerdictRow(name, trial, metric, fmean(map(ranking.scorer.compute_score, runs)))
    if runs is winner_runs:
        return VerdictRow(name, trial, metric, *intervals.estimate_accuracy(runs))
    lead = intervals.estimate_mean(intervals.stack_correct_masks(winner_runs) - masks)
    result = lead.describe_difference("the winner is better", "the winner is worse")
    return VerdictRow(name, trial, metric, *intervals.estimate_accuracy(runs), *lead, result)


def build_verdict_rows(ranking: TrialRanking) -> list[VerdictRow]:
    """Return the verdict rows of `ranking`, winner first. Empty until the winner is confirmed."""
    if not ((winner := ranking.get_best_candidate()) and winner.confirmed):
        return []
    spec, trial, children = ranking.spec, winner.trial, ranking.children
    winner_runs = ranking.get_winner_runs()
    groups = (
        [("tuned", trial, children["confirm", trial])] if trial != ranking.reference_trial else []
    )
    groups.append(
        (spec.reference_name, ranking.reference_trial, children["confirm", ranking.reference_trial])
    )
    if spec.reference_config.method != "source-only":
        groups.append(("source-only", trial, children["baseline", trial]))
    groups.sort(key=lambda group: group[2] is not winner_runs)
    return [_build_row(ranking, *group, winner_runs) for group in groups]
