"""A finished simulated study that has every table except the ablations."""

from search_spaces.space import Range, Space
from support.simulation import create_spec, create_stored_study

MIXED_SPACE = Space(
    {"lr": Range(0.001, 0.1, True), "dropout": Range(0.0, 0.6), "nesterov": (True, False)}
)


def create_finished_study(parent_directory):
    """Return the study's directory, whose name has characters that are special in a URL."""
    return create_stored_study(
        parent_directory / "a #1?", create_spec(space=MIXED_SPACE, trials=25)
    )
