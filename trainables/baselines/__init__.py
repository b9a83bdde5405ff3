"""The baselines: source-only training and DANN."""
