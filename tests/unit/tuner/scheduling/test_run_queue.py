"""Retries, failures and resumption in the run queue."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.simulation import create_search_queue, create_spec, simulate_evaluation, simulate_runs

from search_spaces.space import Range, Space
from trainables.errors import UserError
from tuner.analysis.ranking import TrialRanking
from tuner.reporting import summaries


def test_run_is_retried_at_most_twice_after_losing_its_worker():
    queue = create_search_queue(create_spec())
    for expected_state in ("interrupted", "interrupted", "failed"):
        run = queue.dequeue_run()
        queue.record_failure(run, "worker died", can_retry=True)
        assert (run.trial, run.state) == (0, expected_state)


def test_consecutive_failures_stop_the_study_and_are_retried_on_resume():
    queue = create_search_queue(spec := create_spec())
    for _ in range(4):
        queue.record_failure(queue.dequeue_run(), "injected error")
    with pytest.raises(UserError, match=r"5 consecutive runs failed.*injected error"):
        queue.record_failure(queue.dequeue_run(), "injected error")
    assert not any(run.error for run in simulate_runs(create_search_queue(spec, queue.store)).runs)


def test_scattered_failures_do_not_stop_the_study():
    queue = create_search_queue(spec := create_spec(confirm=0), slots=20)
    for run in [queue.dequeue_run() for _ in range(20)][1::2]:
        queue.record_failure(run, "injected error")
    ranking = TrialRanking(spec, simulate_runs(queue).runs)
    assert "10 runs failed" in "\n".join(summaries.summarize_verdict(ranking))


def test_always_failing_region_of_the_space_does_not_stop_a_resumed_study():
    space, store = Space({"lr": Range(0.001, 0.1, True), "batch_size": Range(32, 512)}), None
    for trial_count in (50, 60):
        queue = create_search_queue(spec := create_spec(space=space, trials=trial_count), store)
        store = queue.store
        while run := queue.dequeue_run():
            if run.config.settings["batch_size"] > 400:
                queue.record_failure(run, "out of memory")
            while not run.has_ended:
                simulate_evaluation(queue, run)
        assert TrialRanking(spec, store.load_runs()).is_finished()
    assert 0 < sum(run.state == "failed" for run in queue.runs) < 20


@settings(max_examples=15)
@given(st.lists(st.integers(1, 40), max_size=4))
def test_resumed_study_equals_an_uninterrupted_one(evaluation_counts):
    spec, store = create_spec(trials=14, confirm=1), None
    for count in [*evaluation_counts, 10**9]:
        store = simulate_runs(create_search_queue(spec, store), evaluations=count).store
    expected = simulate_runs(create_search_queue(spec)).store
    assert store.load_runs() == expected.load_runs()
    assert store.load_evaluations() == expected.load_evaluations()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 80), max_size=4), st.integers(2, 5))
def test_resume_with_concurrent_runs_ends_each_run_exactly_once(evaluation_counts, slots):
    spec, store, ended_runs = create_spec(trials=14), None, []
    for count in [*evaluation_counts, 10**9]:
        queue = simulate_runs(create_search_queue(spec, store, slots), evaluations=count)
        store, ended_runs = queue.store, ended_runs + queue.ended_runs
    assert sorted(ended_runs, key=lambda run: run.trial) == store.load_runs()
    assert TrialRanking(spec, store.load_runs()).is_finished()
    assert Counter(run.phase for run in ended_runs)["search"] == 14
