"""Shadows Optuna, to simulate an internal error in the driver."""

raise AssertionError("injected error")
