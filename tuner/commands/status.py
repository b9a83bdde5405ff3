"""`status`: a study's progress and best trials, on this machine or on a cluster."""

import json
import sys
import time
from argparse import Namespace
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

from tuner import filesystem
from tuner.analysis.ranking import TrialRanking
from tuner.jobs.outputs import write_fetched_outputs
from tuner.reporting import preamble, summaries
from tuner.reporting.resume_command import format_resume_command
from tuner.storage.remote_job import RemoteJobRecord
from tuner.storage.run_store import MeasurementPoint, RunStore
from tuner.storage.study_spec import SPEC_FILE, STUDY_DATABASE, StudySpec


def _write_outputs_silently(directory: Path) -> None:
    with redirect_stdout(sys.stderr):
        write_fetched_outputs(directory)


def _describe_state(directory: Path, state: str, messages: list[str]) -> dict[str, object]:
    name = "unreachable" if state.startswith("on the cluster") else state.partition(" ")[0]
    record = RemoteJobRecord.load(directory)
    cluster = record and record.endpoint.name
    return {"directory": str(directory), "state": name, "cluster": cluster, "messages": messages}


def _describe_study(ranking: TrialRanking, points: list[MeasurementPoint]) -> dict[str, object]:
    from tuner.analysis.verdict import build_verdict_rows  # it imports scipy

    spec, winner, runs = ranking.spec, ranking.get_winner(), dict[str, Counter]()
    for run in ranking.runs:
        runs.setdefault(run.phase, Counter())[run.state] += 1
    ended_count, total = ranking.count_measurement_runs(points)
    return {
        "method": spec.reference_config.method,
        "task": spec.reference_config.task,
        "metric": spec.metric,
        "trials": ranking.trial_count,
        "runs": runs,
        "measurement_runs_left": total - ended_count,
        "running": [
            {name: getattr(run, name) for name in ("trial", "phase", "steps", "objective", "node")}
            for run in ranking.runs
            if run.state == "running"
        ],
        "best": winner
        and {"trial": winner.trial, "score": winner.score, "confirmed": winner.confirmed}
        | {"config": winner.config.to_flat_dict()},
        "verdict": [row._asdict() for row in build_verdict_rows(ranking)],
    }


def run_command(args: Namespace) -> None:
    directory: Path = args.study
    state, messages = "running" if filesystem.is_locked(directory) else "", list[str]()
    if record := RemoteJobRecord.load(directory):
        try:
            state, messages = fetch_remote_state(directory, record)
        except filesystem.DirectoryLockedError:  # an attached command keeps the copy current
            state = f"running on the cluster of {record.endpoint.name}"
    if record and not (directory / SPEC_FILE).exists():  # a model, or a study that has not begun
        if args.json:
            print(json.dumps(_describe_state(directory, state or "ended", messages), indent=2))
            return None if state else _write_outputs_silently(directory)
        print("\n".join([f"{directory}: {state or 'ended'}", *messages]))
        if state or messages:
            print(f"To resume: {format_resume_command(record.command, directory)}")
        return None if state else write_fetched_outputs(directory)
    if record and not state:
        (_write_outputs_silently if args.json else write_fetched_outputs)(directory)
    spec = StudySpec.load(directory)
    with RunStore(directory / STUDY_DATABASE) as store:
        runs, points = store.load_runs(), store.load_points()
    running_runs = [run for run in runs if run.state == "running"]
    if not state:  # a killed command could not store this
        for run in running_runs:
            run.state = "interrupted"
    ranking = TrialRanking(spec, runs)
    state_name = state or ("finished" if ranking.is_finished() else "stopped")
    if args.json:
        values = _describe_state(directory, state_name, messages) | _describe_study(ranking, points)
        return print(json.dumps(values, indent=2))
    title = preamble.format_title(spec.reference_config, spec.settings_class)
    lines = [f"{title}: {state_name}", *messages]
    lines += [
        f"  {summaries.describe_run(run, spec.score_column)}" for run in running_runs if state
    ]
    lines += ["", *summaries.summarize_search(ranking)]
    lines += [*summaries.summarize_measurements(ranking, points), ""]
    lines += summaries.summarize_verdict(ranking)
    if not state:
        lines += ["", *summaries.suggest_next_commands(directory, ranking)]
    print("\n".join(lines))


def fetch_remote_state(directory: Path, record: RemoteJobRecord) -> tuple[str, list[str]]:
    """Fetch the results of the remote job into `directory`.

    Return its state, which is empty once the job has ended and is fetched, and any messages.
    """
    from tuner.remote.client import ClusterUnreachableError
    from tuner.remote.session import RemoteSession

    location = f"on the cluster of {record.endpoint.name}"
    with filesystem.lock_directory(directory), RemoteSession(directory, record) as session:
        try:
            output = session.poll_job()
        except ClusterUnreachableError as error:
            modified = max(path.stat().st_mtime for path in directory.glob("[!.]*"))
            timestamp = time.strftime("%Y-%m-%d %H:%M", time.localtime(modified))
            return location, [f"It cannot be reached ({error}). This is the copy of {timestamp}."]
        if not session.is_released:
            session.write_tables(with_sensitivity=True)
            last_lines = output.splitlines()[-1:]
            return f"running {location}", [line for line in last_lines if "Waiting" in line]
    cause = session.exit_status["error"] if session.exit_status else f"{session.failure_cause}."
    return "", [f"On the cluster: {cause}"] if cause else []
