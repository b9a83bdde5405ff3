"""Parsers for list files (manifests): `path label` lines, CSV and Parquet."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainables.data.files.discovery import EXTENSIONS, normalize_name
from trainables.errors import UserError, format_value

Row = tuple[str, str]  # the path as written, and the label or ""

# Column names after `normalize_name`, in order of preference.
PATH_COLUMNS = (
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "filename",
    "file",
    "imagename",
    "image",
)
LABEL_COLUMNS = ("classname", "labelname", "label", "labels", "class", "category", "target")
MAX_TITLE_LINES = 50  # the number of lines that may precede the header or the first image
MAX_FILE_BYTES = 2**30
MAX_LINE_LENGTH = 5000  # Linux limits a path to 4096 bytes
CSV_HINT = "Save it as CSV, with a header that names the columns 'path' and 'label'."
SUFFIX_PATTERN = rf"\.({'|'.join(EXTENSIONS)})"
PATH_END_PATTERN = re.compile(rf"""{SUFFIX_PATTERN}(?=["'\s,;|]|$)""", re.IGNORECASE)
LINE_PATTERN = re.compile(
    rf"""["']?(?P<path>.+?{SUFFIX_PATTERN})["']?"""
    r"(?: *(?P<separator>[\t,;| ])(?P<label>[^/\\]*|[^.]*))?",
    re.IGNORECASE,
)


def read_manifest(path: Path, strict_labels: bool = False) -> list[Row]:
    """Return the rows of the list file at `path`.

    With `strict_labels`, a label that could be several space-separated columns is an error.
    Error messages omit `path`, which the caller adds.
    """
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path)
    format_error = "is not a directory, a Parquet file, or a list or CSV saved as UTF-8 text"
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{format_error} of at most 1 GiB.")
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
        for line_index, line in enumerate(lines[:MAX_TITLE_LINES]):
            if re.search(SUFFIX_PATTERN, line, re.IGNORECASE):
                continue
            for delimiter in ",;\t|":
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if columns := _find_columns(header):
                    return list(_parse_csv(lines, line_index, delimiter, header, columns))
    except (UnicodeError, csv.Error):
        raise UserError(f"{format_error}.") from None
    return _parse_lines(lines, strict_labels)


def _find_columns(header: Sequence[str]) -> tuple[int, int | None] | None:
    """Return the indices of the path and label columns, or None if there is no path column."""
    names = [normalize_name(name.lstrip("#").strip()) for name in header]
    path_column, label_column = (
        next((names.index(name) for name in candidates if name in names), None)
        for candidates in (PATH_COLUMNS, LABEL_COLUMNS)
    )
    return None if path_column is None else (path_column, label_column)


def _parse_csv(
    lines: list[str],
    header_index: int,
    delimiter: str,
    header: list[str],
    columns: tuple[int, int | None],
) -> Iterator[Row]:
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if not "".join(row).strip() or row == header or row[0].startswith("# "):
            continue
        cells = [cell.strip() for cell in row] + [""] * len(header)
        location = f"line {header_index + 1 + reader.line_num}"
        if any("\n" in cell and re.search(SUFFIX_PATTERN, cell, re.IGNORECASE) for cell in cells):
            raise UserError(f"an unclosed quotation mark spans the rows up to {location}.")
        if any(cells[len(header) :]):
            raise UserError(
                f"{location} has more cells than the header. "
                f"Quote each cell that contains {delimiter!r}."
            )
        if not cells[columns[0]]:
            raise UserError(f"{location} has no path.")
        yield cells[columns[0]], "" if columns[1] is None else cells[columns[1]]


def _parse_lines(lines: list[str], strict_labels: bool) -> list[Row]:
    rows: list[Row] = []
    unquoted_rows: dict[int, Row] = {}  # space-separated, by line number
    for line_number, line in enumerate((line.strip().rstrip(",;") for line in lines), 1):
        if not line or line.startswith("# "):
            continue
        # These two checks bound the quadratic cost of LINE_PATTERN. One path can contain two
        # suffixes, as `scans.tif 2/a.png` does.
        if len(PATH_END_PATTERN.findall(line)) > 2:
            raise _create_several_paths_error(line_number, line)
        if len(line) > MAX_LINE_LENGTH:
            raise UserError(
                f"line {line_number} has {len(line):,} characters. Put one path on each line."
            )
        if match := LINE_PATTERN.fullmatch(line):
            label, separator = (match["label"] or "").strip().strip('"'), match["separator"]
            if PATH_END_PATTERN.search(label):
                raise _create_several_paths_error(line_number, line)
            has_separator = "\t" in label or (separator not in (None, " ") and separator in label)
            if has_separator or re.fullmatch(r"[-\d.]+[\s,;|][-\d.\s,;|]+", label):
                raise UserError(f"line {line_number} has more than a path and a label. {CSV_HINT}")
            rows.append((match["path"], label))
            if separator == " " and not line.endswith('"'):
                unquoted_rows[line_number] = rows[-1]
        elif rows or line_number > MAX_TITLE_LINES or re.match(r"\S*[a-zA-Z][/\\]", line):
            raise UserError(
                f"line {line_number} is not an image path and a label: {format_value(line)}. "
                "A table needs a header that names the columns 'path' and 'label'."
            )
    if strict_labels:
        _check_multiword_labels(unquoted_rows, {label for _, label in rows})
    return rows


def _create_several_paths_error(line_number: int, line: str) -> UserError:
    return UserError(
        f"line {line_number} has {len(PATH_END_PATTERN.findall(line)):,} image paths: "
        f"{format_value(line)}. Put one path on each line, or use CSV with the columns 'path' and "
        "'label'."
    )


def _check_multiword_labels(unquoted_rows: dict[int, Row], labels: set[str]) -> None:
    """Reject `path cat train` and `path cat dog`, but not `path hot dog` next to `path cat`."""
    is_always_multiword = all(" " in label for label in labels)
    for line_number, (path, label) in unquoted_rows.items():
        if " " not in label or not (is_always_multiword or labels.issuperset(label.split())):
            continue
        if normalize_name(label) not in map(normalize_name, re.split(r"[/\\]", path)[:-1]):
            raise UserError(
                f"line {line_number} has more than a path and a label: {format_value(label)} "
                f"could be several columns. {CSV_HINT}"
            )


def _read_parquet(path: Path) -> list[Row]:
    from pyarrow import ArrowException, parquet

    try:
        names = parquet.ParquetDataset(path).schema.names
        if not (columns := _find_columns(names)):
            raise UserError(f"has no column named 'path'. Its columns are {format_value(names)}.")
        table = parquet.read_table(
            path, columns=[names[index] for index in columns if index is not None]
        )
    except ArrowException as error:
        raise UserError(f"is not a Parquet file: {error}") from None
    labels = table[1].to_pylist() if table.num_columns > 1 else [None] * len(table)
    rows = list(zip(table[0].to_pylist(), labels, strict=True))
    for row_number, (image_path, label) in enumerate(rows, 1):
        if not isinstance(image_path, str) and (image_path, label) != (None, None):
            raise UserError(
                f"row {row_number} has {format_value(image_path)} instead of an image path."
            )
    return [(image_path.strip(), _format_label(label)) for image_path, label in rows if image_path]


def _format_label(label: object) -> str:
    if isinstance(label, float):  # pandas stores an integer column with missing values as float
        return f"{label:.15g}".replace("nan", "")
    return "" if label is None else str(label).strip()
