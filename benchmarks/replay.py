"""Searches replayed over a surrogate of recorded learning curves, for docs/search.md.

PYTHONPATH=tests python benchmarks/replay.py record --data DIR --out DIR   # two CPU hours
PYTHONPATH=tests python benchmarks/replay.py rungs|searches|choices [--seeds N]
"""

import argparse
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import optuna
import pandas as pd
from optuna.trial import TrialState
from published import create_paper_overrides
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from support.simulation import create_search_queue, create_spec, simulate_runs

from search_spaces.space import Space, load_default_space
from tuner.scheduling import initial_configs, sampler
from tuner.storage.run_store import Run
from tuner.storage.study_spec import FIRST_RUNG_EVALUATION

CURVES_PATH = Path(__file__).with_name("curves.csv")
TASKS = ("uarn demo", "uarn usps-mnist", "htan mnist-usps")  # no default was tuned on the last one
STEP_COUNT = 9  # a simulated step is a ninth of a run
SCORE_COLUMNS = [f"at {step}/9" for step in range(1, STEP_COUNT + 1)]
SLOTS, NEIGHBOR_COUNT = 2, 20
INITIAL_CONFIG = {"lr": 0.04, "augment": 0.8}
TPE_STARTUP_TRIALS = 10


def load_recorded_space(method: str) -> Space:
    return Space(load_default_space(method).merge_overrides(create_paper_overrides(method)).varied)


def record_curves(args: argparse.Namespace) -> None:
    """Record unpruned searches. A third of their configs are random, and TPE samples the rest."""
    tables, script = [], CURVES_PATH.parents[1] / "tuner/run.py"
    for seed, task_name in enumerate((TASKS * 3)[:8], 1):
        method, task = task_name.split()
        directory = Path(args.out, f"{method}-{task}-{seed}")
        if not (directory / "trials.parquet").exists():
            options = f"--task {task} --steps 900 --trials 30 --no-prune --confirm 0 --seed {seed}"
            command = [sys.executable, script, method, *options.split(), "--local"]
            command += [
                f"--set={name}={value}"
                for name, value in create_paper_overrides(method).fixed.items()
            ]
            subprocess.run([*command, "--data", args.data, "--out", directory], check=True)
        trials = pd.read_parquet(directory / "trials.parquet")
        curves = pd.read_parquet(directory / "curves.parquet")
        scores = curves.pivot(index="trial", columns="step", values="objective").fillna(0.1)
        settings = trials[list(load_recorded_space(method).varied)].astype(float)
        tables.append(settings.join(scores.set_axis(SCORE_COLUMNS, axis=1)).assign(task=task_name))
    pd.concat(tables).set_index("task").to_csv(CURVES_PATH, float_format="%.4g")


class Surrogate:
    """Simulates runs as a Gaussian process's mean curve plus a nearby recorded run's residual."""

    def __init__(self, task_name: str) -> None:
        self.method = task_name.split()[0]
        self.space = load_recorded_space(self.method)
        table = pd.read_csv(CURVES_PATH).query("task == @task_name")
        self.inputs = np.array([self.normalize_settings(row) for _, row in table.iterrows()])
        scores = -np.log(1 - table[SCORE_COLUMNS].to_numpy())
        # A collapsed run would bias the mean, so it is clipped here and kept in the residuals.
        clipped = scores.clip(np.quantile(scores, 0.07, axis=0))
        self.mean, deviation = clipped.mean(0), clipped.std(0)
        length_scales = np.ones(self.inputs.shape[1])
        kernel = ConstantKernel() * Matern(length_scales, (0.3, 30), nu=2.5) + WhiteKernel(0.1)
        with warnings.catch_warnings(action="ignore"):  # about length scales at their bounds
            model = GaussianProcessRegressor(kernel).fit(
                self.inputs, (clipped - self.mean) / deviation
            )
        self.weights, self.kernel = model.alpha_ * deviation, model.kernel_.k1
        precisions = np.diag(np.linalg.inv(model.kernel_(self.inputs)))
        leave_one_out_errors = self.weights / precisions[:, None]
        self.residuals = leave_one_out_errors + scores - clipped
        self.explained_variance = 1 - leave_one_out_errors[:, -1].var() / clipped[:, -1].var()

    def normalize_settings(self, settings: dict) -> list[float]:
        return [entry.normalize_value(settings[name]) for name, entry in self.space.varied.items()]

    def sample_curve(self, settings: dict, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return one seed's learning curve, and the config's expected final score."""
        point, scales = np.array([self.normalize_settings(settings)]), self.kernel.k2.length_scale
        expected = self.mean + (self.kernel(point, self.inputs) @ self.weights)[0]
        neighbors = cdist(point / scales, self.inputs / scales)[0].argsort()[:NEIGHBOR_COUNT]
        noise = self.residuals[rng.choice(neighbors)] - np.median(self.residuals[neighbors], 0)
        curve = 1 - np.exp(-expected - noise)
        return curve.clip(0.1), 1 - np.exp(-expected[-1])


@dataclass
class Replay:
    """One search. After each step, it records the best trial's observed and expected score."""

    surrogate: Surrogate
    seed: int
    curves: dict = field(default_factory=dict)
    best_scores: tuple[float, float] = (0, 0)
    history: list[tuple[float, float]] = field(default_factory=list)

    def evaluate_trial(self, trial: int, settings: dict, step: int) -> float:
        if trial not in self.curves:
            rng = np.random.default_rng([self.seed, trial])
            self.curves[trial] = self.surrogate.sample_curve(settings, rng)
        curve, expected_score = self.curves[trial]
        if step == STEP_COUNT:
            self.best_scores = max(self.best_scores, (curve[-1], expected_score))
        self.history.append(self.best_scores)
        return float(curve[step - 1])


def run_stock_search(replay: Replay, trial_count: int) -> None:
    """Search with Ray's OptunaSearch and ASHAScheduler, as benchmarks/stock.py configures them."""
    objective = {"metric": "score", "mode": "max"}
    distributions = sampler.create_distributions(replay.surrogate.space)
    searcher = OptunaSearch(distributions, seed=replay.seed, **objective)
    scheduler = ASHAScheduler(max_t=STEP_COUNT, reduction_factor=3, **objective)
    running_trials, started_count = {}, 0
    while running_trials or started_count < trial_count:
        while len(running_trials) < SLOTS and started_count < trial_count:
            trial_id, started_count = str(started_count), started_count + 1
            trial = SimpleNamespace(trial_id=trial_id, settings=searcher.suggest(trial_id), step=0)
            running_trials[trial_id] = trial
            scheduler.on_trial_add(None, trial)
        for trial_id, trial in list(running_trials.items()):
            trial.step += 1
            score = replay.evaluate_trial(int(trial_id), trial.settings, trial.step)
            result = {"score": score, "training_iteration": trial.step}
            if scheduler.on_trial_result(None, trial, result) == scheduler.STOP:
                searcher.on_trial_complete(trial_id, result)
                del running_trials[trial_id]
            else:
                searcher.on_trial_result(trial_id, result)


def run_random_search(replay: Replay, trial_count: int) -> None:
    rng, varied = np.random.default_rng(replay.seed), replay.surrogate.space.varied
    for trial in range(trial_count):
        settings = {name: entry.denormalize_value(rng.random()) for name, entry in varied.items()}
        for step in range(1, STEP_COUNT + 1):
            replay.evaluate_trial(trial, settings, step)


def run_tuner_search(
    replay: Replay,
    full_run_count: int,
    use_initial_config: bool = True,
    first_rung: int | None = FIRST_RUNG_EVALUATION,
) -> None:
    """Search with the real queue, sampler and pruner, for the steps of `full_run_count` runs."""
    method, space = replay.surrogate.method, replay.surrogate.space
    spec = create_spec(method, space, trials=1000, confirm=0, first_rung=first_rung)
    configs = [INITIAL_CONFIG] if use_initial_config else []
    spec = replace(
        spec,
        initial_configs=initial_configs.clip_to_space(configs, spec.reference_config, space),
        reference_config=replace(spec.reference_config, seed=replay.seed),
    )
    simulate_runs(
        create_search_queue(spec, slots=SLOTS),
        lambda run, step: replay.evaluate_trial(run.trial, run.config.settings, step),
        evaluations=STEP_COUNT * full_run_count,
    )


def collect_histories(
    surrogate: Surrogate, run_search: Callable, budget: int, seed_count: int
) -> list[np.ndarray]:
    """Return for each seed the best trial's observed and expected score in percent. [steps, 2]."""
    replays = [Replay(surrogate, seed) for seed in range(seed_count)]
    for replay in replays:
        run_search(replay, budget)
    return [100 * np.array(replay.history) for replay in replays]


def measure_rungs(args: argparse.Namespace) -> None:
    """Print how well each step's score predicts the final score, in the recorded curves."""
    for task_name in TASKS:
        table = pd.read_csv(CURVES_PATH).query("task == @task_name")[SCORE_COLUMNS]
        best_indices = table.nlargest(len(table) // 10, SCORE_COLUMNS[-1]).index
        rows = {
            "rank correlation": table.corr("spearman").iloc[-1],
            "best tenth in top third": (table.rank(pct=True).loc[best_indices] > 2 / 3).mean(),
        }
        explained = Surrogate(task_name).explained_variance
        print(f"{task_name}: {len(table)} curves; the surrogate explains {explained:.0%}")
        print(pd.DataFrame(rows).T.round(2).to_string())


def compare_searches(args: argparse.Namespace) -> None:
    """Print the fraction of stock's steps after which the median search has stock's final score."""
    for task_name in TASKS:
        surrogate = Surrogate(task_name)
        medians = {
            name: np.median(collect_histories(surrogate, run_search, 60, args.seeds), 0)
            for name, run_search in {"tuner": run_tuner_search, "random": run_random_search}.items()
        }
        for trial_count in (16, 24, 100):
            histories = collect_histories(surrogate, run_stock_search, trial_count, args.seeds)
            stock_steps = float(np.median(list(map(len, histories))))
            stock_scores = np.median([history[-1] for history in histories], 0)
            fractions = {
                name: [
                    round(float(1 + reached.argmax()) / stock_steps, 2) if reached.any() else None
                    for reached in (median >= stock_scores).T
                ]
                for name, median in medians.items()
            }
            print(
                f"{task_name}, {trial_count} trials, {stock_steps / STEP_COUNT:.1f} full runs, "
                f"observed and expected score {stock_scores.round(1)}: {fractions}",
                flush=True,
            )


def patch_pruned_state(state: TrialState) -> AbstractContextManager:
    """Make the sampler report pruned trials to Optuna as `state`."""
    original = sampler.Sampler.report_result

    def report_result(self: sampler.Sampler, run: Run) -> None:
        if run.state != "pruned":
            return original(self, run)
        score = run.objective if state == TrialState.COMPLETE else None
        self.study.tell(self.open_trials.pop(run.trial), score, state)

    return patch.object(sampler.Sampler, "report_result", report_result)


def patch_startup_trials(center_trial: int) -> AbstractContextManager:
    """Make the sampler draw TPE's random startup trials around the config of `center_trial`."""
    original = sampler.Sampler.suggest_settings

    def suggest_settings(self: sampler.Sampler, trial: int) -> dict:
        if trial <= TPE_STARTUP_TRIALS:
            rng, settings = np.random.default_rng([self.seed, trial]), {}
            center = self.study.trials[center_trial].params
            for name, entry in self.space.varied.items():
                position = entry.normalize_value(center[name]) + rng.normal(0, 0.12)
                settings[name] = entry.denormalize_value(np.clip(position, 0, 1))
            self.study.enqueue_trial(self.space.clip_settings(settings))
        return original(self, trial)

    return patch.object(sampler.Sampler, "suggest_settings", suggest_settings)


def patch_reduction_factor(factor: int) -> ExitStack:
    stack = ExitStack()
    for module in ("tuner.storage.study_spec", "tuner.scheduling.pruner"):
        stack.enter_context(patch(f"{module}.REDUCTION_FACTOR", factor))
    return stack


def compare_variants(args: argparse.Namespace) -> None:
    """Print the best trial's mean expected score, after the steps of 4 and of 16 full runs."""
    surrogates, no_initial_config = list(map(Surrogate, TASKS)), {"use_initial_config": False}
    variants = {
        "default": ({}, nullcontext),
        **{f"first rung {step}": ({"first_rung": step}, nullcontext) for step in (1, 2, 4, None)},
        **{
            f"reduction factor {factor}": ({}, partial(patch_reduction_factor, factor))
            for factor in (2, 4)
        },
        "pruned reported as complete": ({}, partial(patch_pruned_state, TrialState.COMPLETE)),
        "pruned ignored": ({}, partial(patch_pruned_state, TrialState.FAIL)),
        "no initial config": (no_initial_config, nullcontext),
        "no initial config, near the paper's": (
            no_initial_config,
            partial(patch_startup_trials, 0),
        ),
        "near the initial config": ({}, partial(patch_startup_trials, 1)),
    }
    for name, (options, apply_patch) in variants.items():
        run_search, cells = partial(run_tuner_search, **options), [name]
        with apply_patch():
            for surrogate in surrogates:
                mean = np.mean(collect_histories(surrogate, run_search, 16, args.seeds), 0)
                cells += [f"{mean[run_count * STEP_COUNT - 1, 1]:.1f}" for run_count in (4, 16)]
        print(f"| {' | '.join(cells)} |", flush=True)


COMMANDS = {
    "record": record_curves,
    "rungs": measure_rungs,
    "searches": compare_searches,
    "choices": compare_variants,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--data", default="data", help="the directory of MNIST and USPS")
    parser.add_argument("--out", default="studies", help="the directory for recorded studies")
    parser.add_argument("--seeds", type=int, default=100)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    COMMANDS[args.command](args)
