"""The pipeline that runs a search, sweep, ablation or final training."""
