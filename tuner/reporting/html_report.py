"""report.html: a self-contained page with embedded figures, no scripts and no external requests."""

import base64
import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from search_spaces.space import Range
from trainables.errors import format_list
from tuner.analysis.results import StudyResults
from tuner.analysis.verdict import VerdictRow
from tuner.reporting import conclusion_text, findings, formatting, preamble, summaries
from tuner.reporting.formatting import format_assignments, format_setting
from tuner.storage.run_store import Run
from tuner.storage.study_spec import CONFIRM_SEEDS, REDUCTION_FACTOR

TOP_TRIAL_COUNT, MAX_FAILURE_GROUPS = 8, 20


def _build_hyperparameter_rows(study: StudyResults) -> list[dict[str, str]]:
    spec, rules, rows = study.spec, study.spec.settings_class.get_rules(), []
    for name, curve in conclusion_text.list_curves(study).items():
        domain = spec.space.varied.get(name, ())
        searched = domain if isinstance(domain, Range) else ", ".join(map(format_setting, domain))
        rows.append(
            {
                "name": name,
                "description": rules[name].description,
                "domain": str(searched or "not searched"),
                "best": format_setting(study.get_best_settings()[name]),
                "reference": format_setting(spec.reference_config.settings[name]),
                "conclusion": conclusion_text.describe_curve(curve),
                "kind": curve["kind"].iloc[0],
            }
        )
    return rows


def _describe_config(study: StudyResults, run: Run) -> str:
    """Return a search trial's hyperparameters, or another run's differences from its parent."""
    values = run.config.to_flat_dict()
    if run.parent is None:
        return format_assignments({name: values[name] for name in study.spec.space.varied})
    parent_values = study.ranking.runs[run.parent].config.to_flat_dict()
    changes = {name: value for name, value in values.items() if parent_values.get(name) != value}
    return f"{run.phase} of trial {run.parent}, with {format_assignments(changes)}"


def _group_failures(study: StudyResults) -> list[dict[str, Any]]:
    """Group the runs whose error messages differ only in numbers, largest group first."""
    groups = defaultdict(list)
    for run in study.ranking.runs:
        if run.error:
            groups[run.state, re.sub(r"[\d.]+", "", run.error)].append(run)
    return [
        {
            "state": runs[0].state,
            "count": len(runs),
            "trials": format_list((str(run.trial) for run in runs), 8),
            "error": runs[0].error,
            "config": _describe_config(study, runs[0]),
        }
        for runs in sorted(groups.values(), key=len, reverse=True)
    ]


def render_report(
    study: StudyResults, png_images: Mapping[str, bytes], is_running: bool = False
) -> str:
    """Return the HTML report of `study`. `png_images` has its rendered figures by plot name.

    If `is_running`, a browser reloads the page periodically.
    """
    spec, ranking = study.spec, study.ranking
    template = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    ended_count, total = ranking.count_measurement_runs(study.points)
    sweep_rows = pd.concat([study.sensitivity, study.interactions]).query("kind == 'measured'")
    return environment.from_string(template).render(
        formatting=formatting,
        summaries=summaries,
        spec=spec,
        title=preamble.format_title(spec.reference_config, spec.settings_class),
        metric_name=formatting.get_metric_name(spec.metric),
        measurement_warnings=(
            summaries.summarize_measurements(ranking, study.points) if ended_count < total else []
        ),
        timestamp=time.strftime("%Y-%m-%d %H:%M %Z"),
        images={name: base64.b64encode(png).decode() for name, png in png_images.items()},
        is_finished=ranking.is_finished(),
        state_counts=Counter(run.state for run in ranking.search_runs),
        training_seconds=study.trials["seconds"].sum(),
        verdict_rows=[
            VerdictRow(**record)
            for record in formatting.to_records(study.verdict[list(VerdictRow._fields)])
        ],
        selection_notes=summaries.describe_selection(ranking),
        winner=ranking.get_winner(),
        top_candidates=ranking.rank_candidates()[:TOP_TRIAL_COUNT],
        finalist_count=len(
            {
                run.parent
                for run in ranking.runs[ranking.reference_trial :]
                if run.phase == "confirm"
            }
        ),
        reference_trial=ranking.reference_trial,
        sensitivity_warnings=[
            *findings.describe_edge_values(study),
            *findings.describe_stale_measurements(study, sweep_rows),
            *findings.describe_estimate_limits(study),
        ],
        hyperparameters=_build_hyperparameter_rows(study),
        tolerance_note=conclusion_text.describe_tolerance(study),
        sweep_command=conclusion_text.suggest_sweep(study),
        is_running=is_running,
        correlations=formatting.to_records(study.foresight()),
        ablation_rows=formatting.to_records(study.ablation),
        ablation_warnings=findings.describe_stale_measurements(study, study.ablation),
        failures=_group_failures(study),
        max_failure_groups=MAX_FAILURE_GROUPS,
        seed_count=CONFIRM_SEEDS,
        reduction_factor=REDUCTION_FACTOR,
    )
