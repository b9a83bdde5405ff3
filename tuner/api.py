"""Running and reading studies from Python."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search_spaces.space import Space
from trainables.data.tasks import get_cache_directory
from trainables.errors import UserError, add_error_context, match_choice
from trainables.plugins import loader
from trainables.registry import METHODS, get_settings_class, resolve_method_name
from tuner import filesystem
from tuner.commands.options import OPTION_GROUPS
from tuner.jobs.request import JobRequest, format_option
from tuner.prediction import PathLike
from tuner.reporting.formatting import format_command
from tuner.system_errors import require_posix

if TYPE_CHECKING:
    import pandas as pd

    from tuner.study import Study


def load(study_directory: PathLike) -> "Study":
    """Return the tables, best config and plots of the study in `study_directory`."""
    from tuner.study import Study

    return Study(study_directory)


def compare(*studies: "PathLike | Study | Sequence[PathLike | Study]") -> "pd.DataFrame":
    """Return a row for each study or model, paired with the first one on the same images.

    Args:
        *studies: Study or model directories, loaded studies, or lists of them.
    """
    from tuner.analysis.comparison import compare_results

    groups = (item if isinstance(item, list | tuple) else [item] for item in studies)
    return compare_results([_get_directory(study) for group in groups for study in group])


def search(
    method: str,
    *,
    space: PathLike | Mapping[str, object] | None = None,
    set: Mapping[str, object] | None = None,
    **options: object,
) -> "Study":
    """Run, resume or extend a hyperparameter search, and return the study.

    Args:
        method: "uarn", "htan", "dann", "source-only", or a plug-in as "package.module:Class".
        space: A search space file, or a mapping with the same content.
        set: Hyperparameters to fix in every run.
        **options: The command's options: `no_prune=True, trials=50` is `--no-prune --trials 50`.
            A list repeats its option, so `source=["a", "b"]` is the union of two sources.

    Raises:
        UserError: The input is invalid, or the search was stopped.
        RuntimeError: An internal error occurred. The message contains its traceback.
    """
    if (method := resolve_method_name(method)) not in METHODS:
        loader.load_and_trust(method)
    if isinstance(space, Mapping):
        space = _save_space(method, space)
    if not isinstance(set, Mapping | None):
        raise UserError(
            f"set must map hyperparameters to values, as in {{'lr': 0.1}}, not {set!r}."
        )
    assignments = [f"{name}={value}" for name, value in (set or {}).items()]
    options |= {"space": space, "set": assignments}
    return _run_request(_build_request("search", [method], options, method=method))


def sweep(study: "PathLike | Study", *parameters: str, **options: object) -> "Study":
    """Measure sensitivity curves around the best config, and return the updated study.

    Args:
        study: A study directory or a loaded study.
        *parameters: The hyperparameters to sweep. The default is all that the search varied.
        **options: The command's options, as in `sweep(study, "tau", values=[0.5, 0.9], seeds=5)`.
    """
    directory = _get_directory(study)
    arguments = ["sweep", directory, *parameters]
    return _run_request(
        _build_request("sweep", arguments, options, study=directory, parameters=parameters)
    )


def ablate(study: "PathLike | Study", **options: object) -> "Study":
    """Run the method's ablations at the best config, and return the updated study.

    Args:
        study: A study directory or a loaded study.
        **options: The command's options, such as `seeds=5`.
    """
    directory = _get_directory(study)
    return _run_request(_build_request("ablate", ["ablate", directory], options, study=directory))


def _get_directory(study: Any) -> Path:
    path = Path(getattr(study, "directory", study)).expanduser()
    # In the recorded command line, a leading hyphen would be parsed as an option.
    return path.absolute() if str(path).startswith("-") else path


def _build_request(
    kind: Any, arguments: list[Any], keywords: Mapping[str, object], **fields: Any
) -> JobRequest:
    """Parse `keywords` as the options of `kind`. `arguments` begin the recorded command line."""
    options = {option.name: option for group in OPTION_GROUPS[kind].values() for option in group}
    for keyword, value in keywords.items():
        option = options[match_choice(keyword, options, f"an option of {kind}")]
        flag = format_option(option.name)
        if value is None or value is False:
            continue
        with add_error_context(flag):
            if (value is True) == bool(option.parse):
                expected = "a value" if option.parse else "True or False"
                raise UserError(f"it takes {expected}, not {value!r}.")
            if not option.parse:
                fields[option.name], arguments = True, [*arguments, flag]
                continue
            is_list = isinstance(value, Iterable) and not isinstance(value, str)
            texts = list(map(str, value if is_list else [value]))  # type: ignore[call-overload]
            if not option.is_repeatable and len(texts) != 1:
                raise UserError(f"it takes one value, not {len(texts)}.")
            values = list(map(option.parse, texts))
        fields[option.name] = values if option.is_repeatable else values[0]
        arguments = [*arguments, *(f"{flag}={text}" for text in texts)]
    return JobRequest(kind=kind, command=format_command(*arguments), **fields)


def _save_space(method: str, space: Mapping[str, object]) -> Path:
    """Write `space` to the cache, so that the command which the study records can be repeated."""
    text = json.dumps(
        dict(space), default=lambda value: value.tolist() if hasattr(value, "tolist") else [*value]
    )
    with add_error_context("space"):
        Space.parse(get_settings_class(method), json.loads(text))
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    path = get_cache_directory() / "spaces" / f"{digest}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    filesystem.write_atomically(path, text)
    return path


def _run_request(request: JobRequest) -> "Study":
    with require_posix():
        from tuner.commands.job_process import run_in_subprocess

    return load(run_in_subprocess(request))
