"""What a study found, with pandas alone: python examples/three_questions.py studies/uarn-demo"""

import sys
from pathlib import Path

import pandas as pd

study = Path(sys.argv[-1])
if not (study / "verdict.parquet").exists():
    sys.exit(__doc__)
names = ("trials", "verdict", "importance", "sensitivity")
trials, verdict, importance, curves = (pd.read_parquet(study / f"{n}.parquet") for n in names)

print("1. Which hyperparameters work best, and do they beat the paper's and source-only training?")
print(trials.loc[verdict["trial"][:1], importance["parameter"]].round(4))
print(verdict[["config", "metric", "mean", "low", "high", "lead", "verdict"]].round(3).to_string())

print("\n2. Which hyperparameters matter, over what range, and with what confidence?")
print(importance.round(3))
print("The values with no significant difference from the best:")
print(curves[curves["near_best"]].groupby(["parameter", "kind"])["value"].agg(["min", "max"]))

print("\n3. How do I train the final model?")
print("uda-tuner train", study / "best.yaml")
