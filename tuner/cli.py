"""The command line. It imports no large library, so that help and input errors are immediate."""

import argparse
import difflib
import importlib
import io
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from search_spaces.space import load_default_space
from trainables.errors import UserError, match_choice
from trainables.plugins import loader
from trainables.registry import METHODS, get_settings_class
from tuner import logs
from tuner.commands.options import (
    DATA,
    OPTION_GROUPS,
    Option,
    Parser,
    create_integer_parser,
    parse_path,
)
from tuner.execution import signals
from tuner.jobs.request import JobRequest, format_option
from tuner.reporting.formatting import format_command
from tuner.storage.study_spec import MAX_TRIALS, VERSION
from tuner.system_errors import require_posix, translate_system_errors

TABLE_FORMATS = ("markdown", "latex", "csv")
BROKEN_PIPE_EXIT_CODE = 141
HANGUP_EXIT_CODE = 129  # 128 + SIGHUP


class _StoreOnce(argparse.Action):
    """Store a value, and reject a second, different one, which argparse would let replace it."""

    is_stored = False

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if self.is_stored and (previous := getattr(namespace, self.dest)) != values:
            message = f"it takes one value, but is given as {previous} and as {values}. Keep one."
            raise argparse.ArgumentError(self, message)
        self.is_stored = True
        setattr(namespace, self.dest, values)


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        hint = "" if message.endswith((".", "?")) else ". See --help."
        raise UserError(message.removeprefix("argument ") + hint)


def _parse_argument(parse: Parser, text: str) -> object:
    """Call `parse`, and let argparse put the option's name before any error message."""
    try:
        return parse(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_option(parser: Any, option: Option, **keywords: object) -> None:
    if not option.parse:
        keywords["action"] = "store_true"
    else:
        keywords |= {"type": partial(_parse_argument, option.parse), "metavar": option.metavar}
    if option.is_repeatable:
        keywords |= {
            "action": "extend",
            "nargs": "+" if option.name == "values" else 1,
            "default": [],
        }
    parser.add_argument(format_option(option.name), help=option.help, **keywords)


def _format_settings_help(method: str) -> str:
    settings_class, varied = get_settings_class(method), load_default_space(method).varied
    lines = ["hyperparameters for --set and --space, with their defaults on digits:"]
    for name, rule in settings_class.get_rules().items():
        details = [rule.description + (f": {', '.join(rule.choices)}" if rule.choices else "")]
        details += [f"searched from {varied[name]}"] if name in varied else []
        default = str(getattr(settings_class, name)).lower()
        lines.append(f"  {name:<20} {default:<10} {'; '.join(filter(None, details))}")
    return "\n".join(lines)


def _build_parser(plugins: list[str]) -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        description="Hyperparameter search for unsupervised domain adaptation.",
        epilog="For a method of your own, give package.module:Class as the command.",
    )
    parser.add_argument("--version", action="version", version=f"uda-tuner {VERSION}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    path_type = partial(_parse_argument, parse_path)

    def add_command(name: str, text: str, kind: str = "", epilog: str = "") -> Any:
        command = subparsers.add_parser(
            name,
            help=text,
            description=text,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(kind=kind or name)
        for title, options in OPTION_GROUPS.get(kind or name, {}).items():
            group = command.add_argument_group(title)
            for option in options:
                _add_option(group, option)
        return command

    def add_study_command(name: str, text: str) -> Any:
        command = add_command(name, text)
        command.add_argument("study", type=path_type, metavar="STUDY", help="study directory")
        return command

    for method in [*METHODS, *plugins]:
        text = f"search the hyperparameters of {get_settings_class(method).title}, or resume"
        add_command(method, text, "search", _format_settings_help(method)).set_defaults(
            method=method
        )

    command = add_study_command("status", "show a study's progress and best trials")
    _add_option(command, Option("json", "", None, "print one JSON object, for scripts"))

    command = add_study_command("stop", "stop a running study or training, on a cluster too")
    text = "if the cluster is unreachable, keep the local copy as the study"
    _add_option(command, Option("force", "", None, text))

    command = add_study_command("sweep", "measure sensitivity curves around the best config")
    text = "hyperparameters to sweep (default: all that the search varied)"
    command.add_argument("parameters", nargs="*", metavar="PARAM", help=text)

    add_study_command("ablate", "run the paper's ablations at the best config")
    add_study_command("report", "rebuild a study's tables, figures and report.html")

    command = add_command("compare", "print a table of methods and tasks")
    text = "study or model directories"
    command.add_argument("studies", type=path_type, nargs="+", metavar="STUDY", help=text)
    parse_format = partial(match_choice, choices=TABLE_FORMATS, description="a format")
    text = f"{', '.join(TABLE_FORMATS)} (default: markdown)"
    _add_option(command, Option("format", "NAME", parse_format, text), default="markdown")

    command = add_study_command("export", "write a study's best configs as YAML")
    parse_count = create_integer_parser(1, MAX_TRIALS)
    _add_option(
        command, Option("top", "K", parse_count, "number of configs (default: 1)"), default=1
    )
    _add_option(command, Option("out", "DIR", parse_path, "default: STUDY/best-of-TRIALS"))

    text = "a config file; METHOD, for its paper's settings; or METHOD-TASK, for a tuned config"
    add_command("train", "train the final model").add_argument(
        "config", metavar="CONFIG", help=text
    )

    command = add_command("predict", "run inference with a trained model")
    command.add_argument(
        "model", type=path_type, metavar="MODEL", help="directory that train wrote"
    )
    text = "directories, manifests or image files"
    command.add_argument("images", type=path_type, nargs="+", metavar="IMAGES", help=text)
    _add_option(command, Option("out", "FILE", parse_path, ".csv or .parquet file"), required=True)
    _add_option(command, DATA)
    return parser


def parse_arguments(argv: list[str]) -> JobRequest | argparse.Namespace:
    """Return a `JobRequest` for a command that trains, and otherwise the parsed arguments."""
    plugins = [loader.load_and_trust(name) for name in argv[:1] if re.search(r"\w[:.]", name)]
    parser = _build_parser(plugins)
    args, unknown = parser.parse_known_args(argv or ["--help"])
    if args.kind == "sweep" and not any(argument.startswith("-") for argument in unknown):
        args.parameters = [*args.parameters, *unknown]  # argparse omits those after an option
    elif unknown:
        options = list(map(format_option, vars(args)))
        matches = difflib.get_close_matches(unknown[0].partition("=")[0], options, 1, 0.8)
        hint = (
            "Each hyperparameter needs its own --set NAME=VALUE."
            if "set" in args
            else "See --help."
        )
        hint = f"Did you mean {matches[0]}?" if matches else hint
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. {hint}")
    if args.kind in OPTION_GROUPS:
        return JobRequest(command=format_command(*argv), **vars(args))
    return args


def _run_command(args: JobRequest | argparse.Namespace) -> None:
    module_name = "training" if isinstance(args, JobRequest) else args.kind
    output_path = getattr(args, "out", None) or getattr(args, "study", Path())
    try:
        with translate_system_errors(output_path):
            importlib.import_module(f"tuner.commands.{module_name}").run_command(args)
    except UserError:
        _flush_stdout()  # the full disk may be the one that standard output is redirected to
        raise
    _flush_stdout()


def _discard_stdout() -> None:
    """Python flushes again at exit, and would report a write error twice, with exit code 120."""
    signals.redirect_to_null(sys.stdout.fileno())


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        _discard_stdout()
        raise UserError(
            f"cannot write to standard output: {error.strerror}. Redirect it to another file."
        ) from None


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv`), and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode a class or file name
        sys.stdout.reconfigure(errors="backslashreplace")
    logs.configure_console_logging()
    had_terminal = os.isatty(1)
    try:
        with signals.handle_signals(signals.raise_stop_requested), require_posix():
            _run_command(parse_arguments(sys.argv[1:] if argv is None else argv))
    except signals.StopRequested as stop:
        return stop.exit_code
    except BrokenPipeError:  # the reader has exited, as `head` does
        _discard_stdout()
        return BROKEN_PIPE_EXIT_CODE
    except (UserError, OSError) as error:
        if had_terminal and not os.isatty(1):  # a write failed before the shell's SIGHUP arrived
            _discard_stdout()
            return HANGUP_EXIT_CODE
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    return 0
