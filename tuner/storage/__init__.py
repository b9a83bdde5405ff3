"""Stored formats: study specifications, the run store, configs, models and checkpoints."""
