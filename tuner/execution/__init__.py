"""Execute queued runs with Ray Tune, and allocate their CPUs, GPUs and memory."""
