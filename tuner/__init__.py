"""How a study is run and read."""

from trainables.errors import UserError
from tuner.api import ablate, compare, load, search, sweep
from tuner.prediction import predict

__all__ = ["UserError", "ablate", "compare", "load", "predict", "search", "sweep"]
