"""Run the public `Trial` in a user's own `Tuner`."""

from pathlib import Path

from tuner.execution.ray_runtime import start_local_ray

with start_local_ray(1) as temp_directory:
    from ray import tune

    from trainables.tune import Trial

    results = tune.Tuner(
        Trial,
        param_space={"method": "dann", "steps": 18, "lr": tune.grid_search([0.01, 1e6])},
        tune_config=tune.TuneConfig(metric="val_accuracy", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(temp_directory), verbose=0),
    ).fit()
    best = results.get_best_result()
    print(results.num_errors, best.config["lr"], best.metrics["step"])
    print(*(path.name for path in Path(best.checkpoint.path).iterdir()))
