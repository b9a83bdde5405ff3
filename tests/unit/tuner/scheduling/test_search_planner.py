"""Sampling, pruning and confirmation in simulated searches."""

import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.simulation import (
    create_search_queue,
    create_spec,
    score_by_lr,
    simulate_evaluation,
    simulate_runs,
)

from search_spaces.space import Range, Space
from trainables.errors import UserError
from tuner.analysis.ranking import TrialRanking
from tuner.reporting import summaries
from tuner.scheduling import search_planner

LR_SPACE = Space({"lr": Range(0.001, 0.1, True)})


def simulate_search(spec, score=score_by_lr, store=None, slots=1, **options):
    return simulate_runs(create_search_queue(spec, store, slots), score, **options)


def load_ranking(queue):
    return TrialRanking(queue.planner.spec, queue.store.load_runs())


def format_verdict(queue):
    return "\n".join(summaries.summarize_verdict(load_ranking(queue)))


def list_learning_rates(runs):
    return [run.config.settings["lr"] for run in runs]


def test_first_trial_has_the_papers_config_and_is_never_pruned():
    queue = create_search_queue(create_spec(), slots=2)
    reference, other = queue.dequeue_run(), queue.dequeue_run()
    for run in [other] * 9 + [reference] * 9:
        simulate_evaluation(queue, run, lambda run, step: 0.1 if run is reference else 0.9)
    expected = {"lr": 0.01, "mu": 0.3, "lam": 0.005, "tau": 0.95, "alpha": 100, "beta": 0.55}
    assert expected.items() <= reference.config.settings.items()
    assert (reference.state, reference.steps) == ("complete", 9)


def test_only_the_reference_trial_may_lie_outside_the_space():
    space = Space({"lr": Range(0.02, 0.1), "transform": ("flip", "scale")})
    reference, *sampled = load_ranking(simulate_search(create_spec(space=space))).search_runs
    assert reference.config.settings["transform"] == "rotation"
    assert all(space.contains_settings(run.config.settings) for run in sampled)


def test_integer_range_includes_both_bounds():
    queue = simulate_search(
        create_spec("htan", Space({"order": Range(1, 3)}), trials=12, confirm=0)
    )
    assert {run.config.settings["order"] for run in queue.runs[1:]} == {1, 2, 3}


def test_sampler_converges_on_the_optimum():
    queue = simulate_search(create_spec(space=LR_SPACE, trials=40, confirm=0), slots=2)
    log_errors = np.log10(list_learning_rates(queue.runs[25:])) - np.log10(0.03)
    assert np.median(np.abs(log_errors)) < 0.3  # random sampling gives 0.5


def test_sampler_reports_each_search_trials_state_to_optuna():
    queue = create_search_queue(create_spec(confirm=1))
    for scores in ([0.5] * 9, [0.1] * 2, [0.9, 0.9, 0.9, None]):
        run = queue.dequeue_run()
        for score in scores:
            simulate_evaluation(queue, run, lambda run, step, score=score: score)
    queue.record_failure(queue.dequeue_run(), "injected error")
    assert [run.state for run in queue.runs] == ["complete", "pruned", "diverged", "failed"]
    study = queue.planner.sampler.study
    reported = [(trial.state.name, trial.intermediate_values) for trial in study.trials]
    assert reported == [("COMPLETE", {}), ("PRUNED", {2: 0.1}), ("PRUNED", {}), ("PRUNED", {})]
    simulate_runs(queue)
    assert len(study.trials) == 20  # confirmation and baseline runs are not reported


def test_sampler_avoids_the_region_where_trials_diverge():
    def score(run, step):  # high learning rates score best until they diverge
        if run.config.settings["lr"] < 0.02:
            return score_by_lr(run, step)
        return 1 if step < 8 else None

    spec = create_spec(space=LR_SPACE, trials=60, confirm=0, first_rung=None)
    late_runs = simulate_search(spec, score).runs[20:]
    # If diverged trials were reported as failed, most of these would diverge.
    assert sum(run.state == "diverged" for run in late_runs) < len(late_runs) / 2


def test_only_search_trials_are_pruned_and_only_at_rungs():
    runs = simulate_search(create_spec(trials=40), slots=2).runs
    pruned = {(run.phase, run.steps) for run in runs if run.state == "pruned"}
    assert pruned == {("search", 2), ("search", 6)}
    assert {run.state for run in simulate_search(create_spec(first_rung=None)).runs} == {"complete"}


def test_trial_is_scored_by_its_last_evaluation():
    queue = simulate_search(create_spec(trials=1, confirm=0), lambda run, step: 1 - step / 10)
    assert load_ranking(queue).get_best_candidate().score == pytest.approx(0.1)


def test_resume_restores_asha_rungs():
    def score(run, step):
        return run.trial / 10

    queue = create_search_queue(spec := create_spec(first_rung=3, trials=3, confirm=0), slots=3)
    runs = [queue.dequeue_run() for _ in range(3)]
    for run in [runs[1]] * 4 + [runs[2]] * 9:
        simulate_evaluation(queue, run, score)
    assert simulate_search(spec, score, queue.store).runs[1].state == "complete"


def test_extending_a_study_adds_new_trials_and_repeats_no_confirmation():
    store = simulate_search(create_spec(trials=6), slots=2).store
    original_runs = store.load_runs()
    extended = simulate_search(create_spec(trials=30), store=store, slots=2)
    assert store.load_runs()[: len(original_runs)] == original_runs
    assert len(set(list_learning_rates(load_ranking(extended).search_runs))) == 30
    assert max(Counter(repr(run.config) for run in extended.runs).values()) == 1
    assert load_ranking(extended).is_finished()
    assert not create_search_queue(create_spec(trials=10), store).has_work()


def test_confirmations_share_new_seeds_and_the_baseline_has_the_best_recipe():
    ranking = load_ranking(simulate_search(create_spec(), slots=4))
    best = ranking.get_best_candidate()
    groups = [runs for (phase, _), runs in ranking.children.items() if phase != "search" and runs]
    (seeds,) = {tuple(run.config.seed for run in runs) for runs in groups}
    assert (len(groups), len(set(seeds))) == (4, 3)
    assert not set(seeds) & {run.config.seed for run in ranking.search_runs}
    baseline = ranking.children["baseline", best.trial][0].config
    assert baseline.method == "source-only"
    assert baseline.settings["augment"] == best.config.settings["augment"] > 0
    assert all(run.test_accuracy is None for run in ranking.search_runs)


def test_selection_uses_confirmation_scores_and_ignores_test_accuracy():
    def score(run, step):
        is_reference = 0 in (run.trial, run.parent)
        return 0.7 if is_reference else 0.9 if run.phase == "search" else 0.6

    queue = simulate_search(create_spec(), score, test=lambda run: 0.1 if run.parent == 0 else 0.99)
    assert load_ranking(queue).get_best_candidate().trial == 0
    assert "best.yaml contains trial 0" in format_verdict(queue)


def test_diverged_reference_trial_can_be_selected_on_confirmation_seeds():
    def score(run, step):
        return None if run.trial == 0 else 0.95 if run.parent == 0 else 0.6

    best = load_ranking(simulate_search(spec := create_spec(), score)).get_best_candidate()
    assert best.trial == 0
    assert best.config.seed in spec.confirmation_seeds


def test_verdict_reports_that_every_finalist_diverged_on_a_seed():
    def score(run, step):
        return None if run.phase == "confirm" and run.config.seed % 10 == 1 else 0.9

    queue = simulate_search(create_spec(trials=2), score)
    best = load_ranking(queue).get_best_candidate()
    assert best.failed_confirmation
    assert best.describe(queue.planner.spec) in format_verdict(queue)


def test_confirmation_does_not_raise_the_rank_of_a_poor_reference_trial():
    def score(run, step):
        return 0.1 if 0 in (run.trial, run.parent) else score_by_lr(run, step)

    candidates = load_ranking(
        simulate_search(create_spec(first_rung=None), score)
    ).rank_candidates()
    assert [candidate.confirmed for candidate in candidates[:3]] == [True, True, False]
    assert candidates[-1].trial == 0


def test_finalist_that_diverges_on_one_seed_is_not_selected():
    top_trial = load_ranking(simulate_search(create_spec())).get_best_candidate().trial

    def score(run, step):
        diverges = run.parent == top_trial and run.config.seed % 10 == 1
        return None if diverges else score_by_lr(run, step)

    best = load_ranking(simulate_search(create_spec(), score)).get_best_candidate()
    assert best.confirmed
    assert best.trial != top_trial


def test_verdict_reports_only_significant_differences_as_better():
    def get_test_accuracy(run):
        return 0.5 if run.phase == "baseline" else 0.9 if run.parent else 0.898

    lines = format_verdict(simulate_search(create_spec(), test=get_test_accuracy)).splitlines()
    assert "not distinguishable: +0.2" in next(line for line in lines if "paper's" in line)
    assert "the winner is better: +40.0" in next(line for line in lines if "source-only" in line)


def test_verdict_without_confirmation_is_marked_optimistic():
    queue = simulate_search(create_spec(confirm=0))
    assert {run.phase for run in queue.runs} == {"search"}
    assert "optimistic" in format_verdict(queue)


def test_time_limited_study_resumes_its_confirmation_without_new_trials():
    queue = create_search_queue(create_spec(trials=5))
    while not queue.runs or queue.runs[-1].phase == "search":
        simulate_runs(queue, evaluations=1)
    ranking = load_ranking(simulate_search(create_spec(trials=None), store=queue.store))
    assert ranking.is_finished()
    assert len(ranking.search_runs) == 5


def test_search_stops_if_all_initial_trials_diverge():
    with pytest.raises(UserError, match="all diverged"):
        simulate_search(create_spec(trials=100), lambda run, step: None, slots=2)


@pytest.mark.parametrize(("time_limit", "finalist_count"), [(1000, 3), (160, 1)])
def test_time_limit_is_used_and_reserves_time_for_confirmation(
    monkeypatch, time_limit, finalist_count
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(search_planner, "time", clock)

    def score(run, step):  # the simulation reports one second per step
        clock.now += 0.4 if run.phase == "baseline" else 1
        return score_by_lr(run, step)

    queue = create_search_queue(create_spec(trials=None, confirm=3), deadline=time_limit)
    phases = Counter(run.phase for run in simulate_runs(queue, score).runs)
    assert 0.7 * time_limit < clock.now < time_limit
    assert (phases["confirm"], phases["baseline"]) == (3 + 3 * finalist_count, 3)
    assert load_ranking(queue).is_finished()


def test_pessimistic_profile_does_not_end_a_timed_search():
    options = {"deadline": time.monotonic() + 600, "profiled_seconds_per_step": 25}
    queue = simulate_runs(create_search_queue(create_spec(trials=6), slots=2, **options))
    assert sum(run.phase == "search" for run in queue.runs) == 6


def test_warm_start_config_from_the_same_seed_is_not_sampled_again():
    fields = {"space": LR_SPACE, "trials": 6, "confirm": 0}
    lr = list_learning_rates(simulate_search(create_spec(**fields)).runs)[4]
    queue = simulate_search(create_spec(**fields, initial_configs=[{"lr": lr}]))
    assert list_learning_rates(queue.runs).count(lr) == 1


def test_initial_configs_run_once_after_the_reference_trial():
    spec = create_spec(space=LR_SPACE, initial_configs=[{"lr": 0.05}, {"lr": 0.002}], confirm=0)
    queue = simulate_search(spec, store=simulate_search(spec, evaluations=10).store)
    learning_rates = list_learning_rates(queue.runs)
    assert learning_rates[:3] == [0.01, 0.05, 0.002]
    assert len(set(learning_rates)) == len(queue.planner.sampler.study.trials) == 20


def test_grown_trial_count_is_passed_to_the_callback():
    queue, changed_specs = create_search_queue(create_spec(auto_trial_count=True)), []
    queue.planner.on_spec_change = changed_specs.append
    for slots in (10, 10, 2):
        queue.set_slot_count(slots)
    assert [spec.trials for spec in changed_specs] == [40]


@settings(max_examples=10)
@given(st.integers(2, 5), st.integers(2, 7), st.integers(1, 3), st.integers(0, 99))
def test_no_config_repeats_until_all_have_been_tried(lr_count, max_order, slots, resume_at):
    learning_rates = (0.001, 0.003, 0.01, 0.03, 0.1)[:lr_count]
    space, size = Space({"lr": learning_rates, "order": Range(1, max_order)}), lr_count * max_order
    spec = create_spec("htan", space, trials=2 * size + 1, confirm=0)
    store = simulate_search(spec, slots=slots, evaluations=resume_at).store
    runs = simulate_search(spec, store=store, slots=slots).runs
    configs = [(run.config.settings["lr"], run.config.settings["order"]) for run in runs]
    is_reference_in_space = max_order >= 6  # the paper's config has order 6 and lr 0.001
    configs = configs if is_reference_in_space else configs[1:]
    assert len(set(configs[:size])) == size
    assert set(Counter(configs[: 2 * size]).values()) == {2}
