"""The remedy for a GPU that torch cannot use. A driver prints it without importing torch."""

GPU_REQUIREMENTS = (
    "PyPI's torch needs NVIDIA driver 580 or later, and compute capability 7.5 (T4) or later."
)
