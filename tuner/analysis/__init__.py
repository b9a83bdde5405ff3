"""Statistics and result tables of a study. This package imports neither Ray nor torch."""
