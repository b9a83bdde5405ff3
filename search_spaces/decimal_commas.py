"""Lists of numbers in which a comma may be a decimal or a thousands separator."""

import re

from trainables.errors import UserError, format_value

NUMBER_WITH_COMMA = re.compile(r"(?<![\w.])\d+,\d+(e[-+]?\d+)?(?![\w.])", re.IGNORECASE)


def check_decimal_commas(text: str) -> None:
    """Reject `0,5, 1,5`, `0,5,1,5` and `0,01`. Accept `16,32,64` and `0, 5`."""
    values = text.split(",")
    is_suspect = re.search(r"\s|,0\d", text) or len(set(values)) < len(values)
    if is_suspect and (number := NUMBER_WITH_COMMA.search(text)):
        raise UserError(
            f"{format_value(number[0])} in {format_value(text)} could be one number or two. "
            "Write decimals with a point, and put a space between values."
        )
