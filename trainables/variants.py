"""The rows of a method's ablation tables."""

from collections.abc import Mapping
from typing import NamedTuple

Changes = Mapping[str, bool | int | float | str]


class Variant(NamedTuple):
    """A row of an ablation table: the best config, with some changes."""

    table: str
    name: str
    changes: Changes
    reference: str  # the row of the same table to compare with
    method: str = ""  # a different method to train with the same recipe


def chain_variants(table: str, *rows: tuple[str, Changes, str]) -> list[Variant]:
    """Return a table that compares each (name, changes, method) row with the previous row."""
    return [
        Variant(table, name, changes, rows[max(index - 1, 0)][0], method)
        for index, (name, changes, method) in enumerate(rows)
    ]


def against_tuned(table: str, rows: Mapping[str, Changes], tuned: str = "tuned") -> list[Variant]:
    """Return a table that compares each of `rows` with the best config, which is named `tuned`."""
    return [Variant(table, name, changes, tuned) for name, changes in {tuned: {}, **rows}.items()]
