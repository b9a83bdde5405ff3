"""The commands: their options, and a `run` function for each."""
