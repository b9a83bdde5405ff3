"""`predict`: write a model's label for each image, as Parquet or CSV."""

from argparse import Namespace
from pathlib import Path

from trainables.errors import UserError, check_writable
from tuner import filesystem
from tuner.prediction import predict
from tuner.reporting import formatting

COLUMNS = ["path", "label", "confidence"]


def run_command(args: Namespace) -> None:
    output_path: Path = args.out
    is_csv = output_path.suffix.lower() == ".csv"
    if not is_csv and output_path.suffix.lower() != ".parquet":
        raise UserError(f"--out must end in .csv or .parquet, and {output_path} does not.")
    check_writable(output_path.parent)
    is_input = any(path.resolve() == output_path.resolve() for path in args.images)
    overwrite_error = UserError(
        f"--out {output_path} would be overwritten, and it is an input, was edited, or was not "
        "written by predict. Choose another --out, or delete that file."
    )
    # Predictions without a recorded checksum are unedited if the new ones turn out identical.
    if is_input or (
        filesystem.is_user_file(output_path)
        and (filesystem.read_checksums(output_path) or not _has_columns(output_path, is_csv))
    ):
        raise overwrite_error

    table = predict(args.model, args.images, args.data)
    label_counts = table["label"].value_counts()
    if is_csv:
        for column, prefix in (("path", "./"), ("label", "'")):
            table[column] = formatting.escape_formulas(table[column], prefix)
        content = table.to_csv(index=False, float_format="%.6f").encode()
    else:
        content = table.to_parquet(index=False)
    if filesystem.is_user_file(output_path) and not filesystem.has_content(output_path, content):
        raise overwrite_error
    with filesystem.explain_full_disk(output_path.parent):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        filesystem.write_output(output_path, content)
    print(
        f"{formatting.format_count(len(table), 'image')} labeled, in {output_path}. "
        f"Classes predicted: {len(label_counts):,}; the most frequent is "
        f"{label_counts.index[0]!r}, on {label_counts.iloc[0] / len(table):.0%}."
    )


def _has_columns(path: Path, is_csv: bool) -> bool:
    """Return whether `path` is a table with the columns that `predict` writes."""
    import pandas as pd

    try:
        return list(pd.read_csv(path, nrows=0) if is_csv else pd.read_parquet(path)) == COLUMNS
    except OSError, ValueError:
        return False
