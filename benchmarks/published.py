"""Search space overrides for measuring the methods as their papers define them."""

from search_spaces.space import Space


def create_paper_overrides(method: str) -> Space:
    """Return a space that disables this project's additions to `method`."""
    unused = {} if method == "uarn" else {"tau": 0.95}  # only self-training reads it
    return Space({"augment_target": 1.0, "distort": 0.0, "nu": 0.0, "invert": 0.0, **unused})
