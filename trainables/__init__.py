"""Training of a single config: data, models, methods and the training loop."""
