"""`compare`: a table of methods and tasks, from studies and trained models."""

from argparse import Namespace

from tuner.reporting import comparison_table
from tuner.reporting.formatting import escape_formulas
from tuner.storage.model_directory import METADATA_FILE
from tuner.storage.study_spec import StudySpec


def run_command(args: Namespace) -> None:
    for directory in args.studies:  # before pandas is imported, so that an error is immediate
        if not (directory / METADATA_FILE).is_file():
            StudySpec.load(directory)
    from tuner.analysis.comparison import compare_results

    table = compare_results(list(dict.fromkeys(args.studies)))
    if args.format == "csv":
        for column, prefix in (("study", "./"), ("reference", "./"), ("task_name", "'")):
            table[column] = escape_formulas(table[column], prefix)
        print(table.to_csv(index=False, float_format="%.6f"), end="")
    elif args.format == "latex":
        print(comparison_table.format_latex(table))
    else:
        print(comparison_table.format_markdown(table))
