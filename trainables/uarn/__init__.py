"""UARN: "Unsupervised Attention Regularization Based Domain Adaptation"."""
