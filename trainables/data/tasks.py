"""Task definitions, and the paths of a task's data."""

import os
import re
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

from trainables.errors import format_list, match_choice

CUSTOM_TASK = "own-images"
SET_NAMES = ("source", "target", "val", "test")
PATH_FIELDS = ("data", *SET_NAMES)
SPLIT_VERSION = 2  # of the algorithm that assigns image files to the validation and test sets


@dataclass(frozen=True)
class Task:
    """A source domain and a target domain, with their training defaults."""

    collection: str  # the dataset family, which determines how the files are read
    source: str
    target: str
    recipe: str
    steps: int  # the default number of training steps
    max_validation_size: int = 2000  # when the validation set is drawn from the target


def _create_domain_pair_tasks(collection: str, *domains: str) -> dict[str, Task]:
    return {
        f"{collection}:{source}-{target}": Task(collection, source, target, "photos", steps=5000)
        for source, target in permutations(domains, 2)
    }


TASKS = {
    "demo": Task("digits", "mnist-5k", "optdigits", "digits", steps=900, max_validation_size=400),
    "usps-mnist": Task("digits", "usps", "mnist", "digits", steps=2700),
    "mnist-usps": Task("digits", "mnist", "usps", "digits", steps=2700, max_validation_size=1000),
    "svhn-mnist": Task("digits", "svhn", "mnist", "svhn", steps=2700),
    "oracle241": Task("oracle241", "handprint", "scan", "characters", steps=100_000),
    **_create_domain_pair_tasks("office31", "amazon", "dslr", "webcam"),
    **_create_domain_pair_tasks("office-home", "art", "clipart", "product", "realworld"),
    CUSTOM_TASK: Task(CUSTOM_TASK, "", "", "photos", steps=2000),
}
TASK_NAMES_HELP = (
    "demo, usps-mnist, mnist-usps, svhn-mnist, oracle241, office31:A-B (of amazon, dslr, webcam) "
    "or office-home:A-B (of art, clipart, product, realworld)"
)


def resolve_task_name(raw_name: object) -> str:
    """Return the key of `TASKS` that `raw_name` denotes, or raise UserError."""
    if isinstance(raw_name, str):  # papers spell these names in several ways
        raw_name = re.sub(r"real([-_ ]?world)?", "realworld", raw_name.lower())
        raw_name = re.sub(r"[-_](31|241)", r"\1", raw_name)
    return match_choice(raw_name, TASKS, "a task", f"Use {TASK_NAMES_HELP}.")


@dataclass(frozen=True)
class DataPaths:
    """The locations of a task's data. A named task sets no path except `data`.

    The paths are absolute, because a trial changes its working directory.
    """

    data: str | None = None
    source: str | tuple[str, ...] | None = None  # a tuple is the union of several sources
    target: str | None = None
    val: str | None = None
    test: str | None = None
    unlabelled: bool = False  # ignore the target's directory names and labels
    split_version: int = SPLIT_VERSION  # a study and its configs keep their initial version

    def __post_init__(self) -> None:
        # One representation for each set of sources, because job identities hash this object.
        if isinstance(self.source, list | tuple):
            paths = tuple(sorted(set(map(os.fspath, self.source))))
            object.__setattr__(self, "source", paths if len(paths) > 1 else next(iter(paths), None))

    def to_dict(self) -> dict[str, str | tuple[str, ...] | bool | int]:
        """Return the fields that differ from their defaults."""
        defaults = vars(DataPaths())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def get_paths(self, set_name: str) -> list[Path]:
        """Return the paths of one of `SET_NAMES`. Only the source can have more than one."""
        value = getattr(self, set_name)
        return [Path(path) for path in (value if isinstance(value, tuple) else [value]) if path]

    def get_set_paths(self) -> dict[str, Path]:
        """Return the path of each custom set. Additional sources are 'source (2)' and so on."""
        return {
            f"{name} ({index + 1})" if index else name: path
            for name in SET_NAMES
            for index, path in enumerate(self.get_paths(name))
        }

    def get_task_name(self, task: str) -> str:
        """Return the name of a named `task`, or SOURCE-TARGET for the user's own images."""

        def get_domain_name(path: Path | str | None) -> str:
            names = [Path(component).stem for component in reversed(Path(path or "").parts)]
            return next((name for name in names if name.lower() not in ("images", "train")), "")

        source_name = format_list(map(get_domain_name, self.get_paths("source")), 3)
        return f"{source_name}-{get_domain_name(self.target)}" if task == CUSTOM_TASK else task

    def get_data_directory(self) -> Path:
        """Return the directory that contains the named tasks' datasets."""
        return Path(self.data) if self.data else get_cache_directory() / "data"


def get_cache_directory() -> Path:
    """Return this program's cache directory, which follows XDG_CACHE_HOME."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "uda-tuner").expanduser().absolute()
