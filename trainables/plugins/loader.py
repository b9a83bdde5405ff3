"""Imports a plug-in, which is a user-defined method named `package.module:Class`."""

import ast
import hashlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, get_args, get_origin

from trainables.errors import UserError, add_error_context, format_exception_line, format_value
from trainables.plugins import schema
from trainables.settings import Settings

PROJECT_PACKAGES = ("search_spaces", "trainables", "tuner")
NAME_PATTERN = re.compile(r"([^\W\d]\w*\.)*[^\W\d]\w*:[^\W\d]\w*")


class Plugin(NamedTuple):
    method: type
    settings: type[Settings]
    files: dict[Path, Path]  # modules to upload to a cluster (not pip-installed), by relative path
    digest: str  # of its code, ignoring comments and formatting


loaded_plugins: dict[str, Plugin] = {}  # an import cache, process-wide like sys.modules


def validate_name(name: str) -> str:
    """Return `name` if it has the form `package.module:Class`, or raise `UserError`."""
    if not NAME_PATTERN.fullmatch(name) or "__" in name or name.partition(":")[0].endswith(".py"):
        raise UserError(
            f"{format_value(name)} is not a method. Name a plug-in by its import path: "
            "package.module:Class for a class in package/module.py."
        )
    return name


def _get_trust_marker(name: str) -> Path:
    key = hashlib.sha256(f"{Path.cwd()}\0{name}".encode(errors="replace")).hexdigest()[:24]
    return Path("~/.uda-tuner/methods", key).expanduser()


def load_and_trust(name: str) -> str:
    """Import a plug-in that the user named, record it as trusted here, and return `name`.

    Only a trusted plug-in is imported from the working directory. A name in a study or a config
    file is not trusted, because the file may come from someone else.
    """
    _load_plugin(validate_name(name), search_cwd=True)
    _get_trust_marker(name).parent.mkdir(0o700, parents=True, exist_ok=True)
    _get_trust_marker(name).touch()
    return name


def get_plugin(name: str) -> Plugin:
    """Return the plug-in `name`, importing it on first use."""
    return loaded_plugins.get(name) or _load_plugin(
        name, search_cwd=_get_trust_marker(name).exists()
    )


@contextmanager
def translate_plugin_errors(name: str) -> Iterator[None]:
    """Convert an exception in the plug-in `name` to a `UserError` with its file and line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        project_root = Path(__file__).parents[1]
        locations = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in traceback.extract_tb(error.__traceback__)
            if not Path(frame.filename).is_relative_to(project_root)
            and not re.search(r"^<|/lib(64)?/python", frame.filename)
        ]
        raise UserError(
            f"{name}: {format_exception_line(error)}{''.join(locations[-1:])}"
        ) from None


def _load_plugin(name: str, search_cwd: bool) -> Plugin:
    if search_cwd and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that it cannot shadow a library
    module = name.partition(":")[0]
    with translate_plugin_errors(name):
        try:
            method = pkgutil.resolve_name(name)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            prefix = "in the working directory, " if search_cwd else ""
            raise UserError(
                f"the method {name} needs the module {module}, which is not {prefix}installed or "
                "on PYTHONPATH. If you trust its code, add its directory to PYTHONPATH "
                "(PYTHONPATH=. for the working directory)."
            ) from None
        with add_error_context(name):
            loaded_plugins[name] = Plugin(
                method, _build_plugin_settings(method), *_collect_source_files(module)
            )
    return loaded_plugins[name]


def _build_plugin_settings(method: object) -> type[Settings]:
    from trainables.method import Method

    if not (isinstance(method, type) and issubclass(method, Method)):
        raise UserError("is not a subclass of trainables.method.Method.")
    if method.step is Method.step:
        raise UserError("has no step method.")
    if method.forward is not Method.forward:
        raise UserError("must override features, not forward, which inference does not call.")
    bases = (base for cls in method.__mro__ for base in vars(cls).get("__orig_bases__", ()))
    settings_class = next((get_args(base)[0] for base in bases if get_origin(base) is Method), None)
    if not (isinstance(settings_class, type) and issubclass(settings_class, Settings)):
        raise UserError(
            "must declare its settings class: subclass Method[YourSettings] or Method[Settings]."
        )
    return schema.build_settings_class(settings_class, method.__name__)


def _collect_source_files(module_name: str) -> tuple[dict[Path, Path], str]:
    """Return `Plugin.files` and `Plugin.digest`, of the modules from the plug-in's import root."""
    package, locations = module_name.partition(".")[0], {}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        path = Path(*name.split("."), *["__init__"] * (file.stem == "__init__")).with_suffix(".py")
        if file.parts[-len(path.parts) :] == path.parts:
            locations[name] = file.parents[len(path.parts) - 1], path
    root = locations[module_name][0]
    is_installed = root.name in ("site-packages", "dist-packages")
    paths = sorted(
        path
        for name, (directory, path) in locations.items()
        if directory == root and (top_level := name.partition(".")[0]) not in PROJECT_PACKAGES
        if top_level == package or not is_installed
    )
    code = "".join(ast.unparse(ast.parse((root / path).read_bytes())) for path in paths)
    files = {} if is_installed else {path: root / path for path in paths}
    return files, hashlib.sha256(code.encode()).hexdigest()[:8]
