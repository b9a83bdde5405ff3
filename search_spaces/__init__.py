"""Hyperparameter search spaces: a YAML file for each method, and the code that loads them."""
