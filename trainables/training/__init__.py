"""The training loop: steps, evaluation, checkpoints and GPU acceleration."""
