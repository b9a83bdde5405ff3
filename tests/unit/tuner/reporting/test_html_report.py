"""The output of the `report` command, on simulated studies."""

import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import optuna
import pytest
from support.simulation import (
    create_search_queue,
    create_spec,
    create_stored_study,
    score_by_lr,
    simulate_evaluation,
)
from support.studies import MIXED_SPACE, create_finished_study

import tuner
from trainables.config import EvaluationResult
from tuner import filesystem
from tuner.jobs.outputs import LiveReport
from tuner.reporting.html_report import render_report
from tuner.storage.run_store import RunStore

MARKUP = '<script>alert("x")</script> & $\\frac$'
SECTIONS = [
    "Verdict",
    "Hyperparameter sensitivity",
    "Hyperparameter importance",
    "Search history",
    "Ablations",
    "Failed runs",
]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def run_report(run_cli, study_directory):
    run_cli("report", study_directory)
    return ParsedPage(Path(study_directory, "report.html").read_text())


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    return create_finished_study(tmp_path_factory.mktemp("studies"))


def test_report_is_self_contained_and_starts_with_verdict(study_directory, run_cli):
    (study_directory / "importance.parquet").unlink()
    page, study = run_report(run_cli, study_directory), tuner.load(study_directory)
    assert re.findall(f"^({'|'.join(SECTIONS)})$", page.text, re.MULTILINE) == SECTIONS
    tuned, reference, _ = study.verdict.itertuples()
    assert f"{100 * tuned.mean:.1f} [{100 * tuned.low:.1f}, {100 * tuned.high:.1f}]" in page.text
    assert f"is {100 * reference.lead:.1f} percentage points better than the paper's" in page.text
    links = [
        attributes[key] for _, attributes in page.tags for key in {"src", "href"} & set(attributes)
    ]
    assert [link[:15] for link in links] == ["data:image/png;"] * 7
    figure_files = {path.name for path in (study_directory / "figures").glob("[!.]*")}
    assert figure_files == {
        f"{name}.{suffix}" for name in study.plots() for suffix in ("png", "pdf")
    }
    assert (study_directory / "importance.parquet").exists()


def test_report_exports_optuna_database_while_study_is_locked(study_directory, run_cli):
    with filesystem.lock_directory(study_directory):
        run_cli("report", study_directory)
    Path("optuna.db").write_bytes((study_directory / "optuna.db").read_bytes())
    exported = optuna.load_study(study_name=None, storage="sqlite:///optuna.db")
    expected = tuner.load(study_directory).trials.query("phase == 'search'")
    expected_params = expected[list(MIXED_SPACE.varied)].to_dict("records")
    assert [trial.state.name.lower() for trial in exported.trials] == expected["state"].tolist()
    assert [trial.params for trial in exported.trials] == expected_params
    assert [trial.last_step for trial in exported.trials] == expected["steps"].tolist()
    assert exported.best_value == expected.query("state == 'complete'")["objective"].max()


def test_report_explains_missing_results_with_three_trials(run_cli):
    page = run_report(run_cli, create_stored_study("s", create_spec(trials=3, confirm=0)))
    assert "no verdict yet" in page.text
    assert "Too few trials to estimate sensitivity" in page.text
    with pytest.raises(tuner.UserError, match="It needs more trials"):
        tuner.load("s").plot("importance")


def test_report_headline_says_when_difference_is_not_significant():
    spec = create_spec(trials=3, confirm=1)
    study = tuner.load(create_stored_study("s", spec, lambda *_: 0.8))
    expected = "reaches 80.0% test accuracy. It shows no significant difference from source-only."
    assert expected in ParsedPage(render_report(study, {})).text


@pytest.mark.parametrize(
    "compute_score", [lambda *_: None, score_by_lr], ids=["diverged", "scored"]
)
def test_report_groups_failures_and_escapes_markup(run_cli, compute_score):
    spec = create_spec(trials=6, confirm=0, command=MARKUP)
    with RunStore(create_stored_study("s", spec, evaluations=0) / "study.db", write=True) as store:
        queue = create_search_queue(spec, store)
        while run := queue.dequeue_run():
            if run.trial % 3:
                queue.record_failure(run, f"{MARKUP} at {run.trial}")
            while not run.has_ended:
                simulate_evaluation(queue, run, compute_score)
    page = run_report(run_cli, "s")
    assert f"4failed1, 2, 4, 5{MARKUP} at 1" in page.text
    assert "script" not in {tag for tag, _ in page.tags}


def test_label_free_report_uses_merit_and_mentions_higher_baseline(run_cli):
    sizes = {"source": 9, "target": 9, "validation": 0, "test": 0}
    fields = {"objective": "label-free", "sizes": sizes, "first_rung": None, "confirm": 1}
    # With a later score version, the higher baseline would win.
    spec = create_spec(space=MIXED_SPACE, score_version=1, **fields)
    with RunStore(create_stored_study("s", spec, evaluations=0) / "study.db", write=True) as store:
        queue = create_search_queue(spec, store)
        while run := queue.dequeue_run():
            # Dropout lowers a run's agreement with the others, but not its own score.
            is_distinct = np.arange(100) < 100 * run.config.settings["dropout"]
            predictions = np.where(is_distinct, run.trial + 1, 0).astype("<i2").tobytes()
            scores = {"label_free": 0.99 if run.phase == "baseline" else 0.7 - run.trial / 1000}
            result = EvaluationResult(
                9, scores, False, 1, "n", "cpu", "", 1, predictions=predictions
            )
            queue.record_result(run, result)
    page = run_report(run_cli, "s")
    means = tuner.load("s").curve("dropout")["mean"]
    assert means.iloc[0] > means.iloc[-1] + 0.05
    assert "though source-only scored higher. Its accuracy is unknown" in page.text


def test_live_report_reloads_itself_until_the_job_ends():
    report = LiveReport(directory := create_stored_study("live", create_spec(), evaluations=20))
    report.refresh(with_figures=True)
    assert 'http-equiv="refresh"' in (directory / "report.html").read_text()
    report.refresh(with_figures=False, is_running=False)
    page = (directory / "report.html").read_text()
    assert ("<img" in page, "http-equiv" in page) == (True, False)
