"""A loader for user-written YAML files: search spaces and configs."""

from pathlib import Path
from typing import Any

import yaml

from search_spaces.decimal_commas import check_decimal_commas
from trainables.errors import UserError, add_error_context, format_value

MAX_BYTES = 100_000


class _Loader(yaml.BaseLoader):
    """Leaves scalars as strings for `Rule.parse`, because YAML 1.1 misreads `1e-3`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            name = str(key.value).lower().replace("-", "_") if key.id == "scalar" else None
            if name is None or name in mapping:
                problem = f"{format_value(name)} is specified twice" if name else "expected a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            mapping[name] = self.construct_object(value, deep)
        return mapping

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        text, end_index = "", None
        for item in node.value:
            is_adjacent = end_index == item.start_mark.index - 1
            text += "" if end_index is None else "," if is_adjacent else ", "
            text += item.value if item.id == "scalar" and not item.style else "..."
            end_index = item.end_mark.index
        with add_error_context(f"line {node.start_mark.line + 1}"):
            check_decimal_commas(text)
        return super().construct_sequence(node, deep)


def load_yaml_mapping(path: Path) -> dict[str, Any]:
    """Return the mapping in `path`, with lowercase keys. The caller adds `path` to errors."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise UserError(f"is larger than {MAX_BYTES // 1000} kB, the limit for a YAML file.")
        content = yaml.load(raw, _Loader)
    except OSError as error:
        raise UserError(f"{error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = " The file has non-breaking spaces; retype them." if "\xa0".encode() in raw else ""
        raise UserError(f"line {line}: {error.problem}.{hint}") from None
    except yaml.YAMLError, RecursionError:
        raise UserError("is not YAML text. Save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise UserError("expected lines of the form 'name: value', such as 'lr: 0.01'.")
    return content
